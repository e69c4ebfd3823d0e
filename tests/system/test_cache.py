"""The sample cache changes no byte, and scaled decoding changes few."""

import numpy as np
import pytest

from batchwell import Graph, Loader, SampleError
from support.inline import Inline, photo, save
from support.service import cast, eventually


@pytest.mark.slow
def test_a_worker_killed_as_it_writes_spoils_nothing(serve, tmp_path):
    streams = {
        "s": cast("DiesWritingTheCache", marker="died", n=40, size=5000) | {"deterministic": True, "batch_size": 8}
    }
    found = []
    for size in ("0", "4MiB"):
        served = serve(streams, cache=size)
        found.append([served.get(f"/v1/streams/s/batches/{step}") for step in range(15)])
    assert found[0] == found[1] and (tmp_path / "died").exists() and served.metric("workers/restarts") == 1
    assert served.metric("streams/s/cache_hits") >= 70 and 200_000 < served.metric("cache/bytes") < 260_000


def test_the_lookups_of_a_failed_build_are_not_counted_for_the_next_stream(serve):
    failing = cast("Faulty", fault="complain", n=24) | {"deterministic": True, "batch_size": 8, "shuffle": False}
    served = serve({"failing": failing, "uncached": cast("Numbers")}, workers=1)
    with Loader(served.url, "failing") as loader:
        for _ in range(2):  # the second try finds the sample before the bad one in the cache
            with pytest.raises(SampleError):
                loader.fetch(2)
    served.get("/v1/streams/uncached/batches/1")
    assert [served.metric(f"streams/uncached/cache_{kind}") for kind in ("hits", "misses")] == [0, 0]


def test_scaling_spares_small_or_annotated_photos_and_is_the_same_in_a_graph(serve, tmp_path):
    ops, large = [{"op": "resize", "size": 64}], save(tmp_path / "large" / "a.jpg", photo(1200, 1800))
    save(tmp_path / "small" / "a.jpg", photo(1000, 1500))
    save(tmp_path / "masks" / "a.png", np.zeros((1200, 1800), np.uint8))
    for folder, keys in (("small", {}), ("large", {"masks": "../masks/{stem}.png"})):
        assert np.array_equal(
            *(
                Inline("images", tmp_path / folder, ops, {"scale_jpeg": flag}, **keys).all()["image"]
                for flag in (True, False)
            )
        )
    served = serve(
        {"s": {"source": {"path": "large"}, "ops": ops}}, graphs={"g": {"nodes": {"a": {"stream": "s"}}}}, workers=1
    )
    with Loader(served.url) as loader, Graph(served.url, "g") as prepare:
        assert np.array_equal(prepare({"image": large.read_bytes()})["image"], loader[0]["image"][0])


def test_the_cache_does_not_hide_code_that_is_wrongly_marked_deterministic(serve, tmp_path):
    code = "import time\nclass Rows(list):\n  __getitem__ = lambda self, id: time.time_ns()\nrows = Rows([0] * 8)"
    (tmp_path / "clock.py").write_text(code)
    served = serve({"s": {"source": {"type": "dataset", "call": "clock.py:rows"}, "deterministic": True}}, workers=1)
    eventually(lambda: "not reproducible" in served.log)
