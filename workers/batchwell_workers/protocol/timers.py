"""Fixed timers of the service and its workers, which a test can shorten so that it need not wait for them."""

import json
import os

_OVERRIDES: dict[str, float] = json.loads(os.environ.get("BATCHWELL_TEST_TIMERS", "{}"))


def timer(name: str, seconds: float) -> float:
    """Return `seconds`, or the override for `name` in the JSON object in the variable BATCHWELL_TEST_TIMERS."""
    return _OVERRIDES.get(name, seconds)
