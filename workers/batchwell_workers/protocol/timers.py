"""Fixed timers of the service and its workers, which a test can shorten so that it need not wait for them."""

import json
import os

_OVERRIDES: dict[str, float] = json.loads(os.environ.get("BATCHWELL_TEST_TIMERS", "{}"))


def timer(name: str, seconds: float) -> float:
    """`seconds`, unless the variable BATCHWELL_TEST_TIMERS, a JSON object, has `name`."""
    return _OVERRIDES.get(name, seconds)
