import os
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support.service import Served  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_LONGEST = ("cli", "connections", "generators", "graphs", "usercode", "verdicts", "workers")
_skipped = []


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("BATCHWELL_") or name in ("RANK", "WORLD_SIZE") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        patch.setenv("SSL_CERT_FILE", os.devnull)  # no test needs the system's authorities, which take 50 ms a start
        yield


@pytest.fixture(scope="module", autouse=True)
def no_process_left(clean_environment):
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.fixture
def serve(tmp_path):
    """Starts `batchwell serve` on a dict of streams, and stops it after the test."""
    started = []

    def start(streams, **options):
        started.append(Served(tmp_path, streams, **options))
        return started[-1]

    yield start
    for served in started:
        served.close()


def pytest_collection_modifyitems(items):
    """The files that wait longest go first, or the run would end with one of them alone."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _LONGEST)


def pytest_runtest_logreport(report):
    if report.skipped:
        _skipped.append(report.nodeid)


def pytest_collectreport(report):
    pytest_runtest_logreport(report)


def pytest_sessionfinish(session):
    if _skipped and os.environ.get("CI"):
        print(f"\nA skipped test is a failure in CI: {_skipped}")
        session.exitstatus = 1
