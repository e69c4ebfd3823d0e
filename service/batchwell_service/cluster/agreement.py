"""The check that replicas would all have the same streams after a reload."""

from collections.abc import Mapping
from typing import Any

from batchwell.errors import RequestError


def check_agreement(answers: Mapping[str, Any]) -> None:
    """Raise RequestError unless these answers to a dry run, by replica, give each stream the same history."""
    histories = {
        replica: {name: stream["history"] for name, stream in answer["streams"].items() if stream["history"]}
        for replica, answer in answers.items()
    }
    (one, ours), *others = histories.items()
    for other, theirs in others:
        if odd := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
            raise RequestError(
                f"the replicas {one} and {other} would differ in stream {odd[0]!r}, so none was reloaded. Give them "
                "the same config, code and data.",
                "reload_refused",
            )
