import http.client
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import urllib.error

import numpy as np
import psutil
import pytest

import batchwell
from batchwell import Loader
from batchwell._local import pickled_objects
from batchwell_workers.runtime.failures import is_transient
from support.inline import Inline
from support.service import CAST, Served, cast, eventually, frames, is_gone


def call(name, **keys):
    return {"op": "call", "call": f"{CAST}:{name}", **keys}


def function(name, **keys):
    return {"source": {"type": "function", "call": f"{CAST}:{name}", "samples": 50, **keys}}


STREAMS = {
    "numbers": cast("Numbers") | {"ops": [call("jitter"), call("Scale", args={"by": 2})]},
    "twin": cast("Numbers"),
    "reseeding": cast("Reseeding"),
    "splitting": cast("Splitting"),
    "noise": function("noise"),
    "plain": function("plain_noise"),
    "fixed": function("noise", deterministic=True),
    "collated": cast("Nested") | {"collate": f"{CAST}:pad_tokens"},
    "reusing": cast("Reusing"),
    "holding": cast("Holding") | {"ops": [call("add_in_place")]},
    "forgetful": cast("Numbers") | {"ops": [call("forget_to_return")], "on_error": "skip"},
    "uneven": cast("Nested") | {"ragged": ["boxes"]},
    "surroundings": cast("Surroundings"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("service"), STREAMS, workers=4, env={"OMP_NUM_THREADS": "8"})
    yield served
    served.close()


def two_epochs(served, name):
    with Loader(served.url, name, batch_size=200, shuffle=False) as loader:
        return loader[0], loader[1]


def test_all_user_code_gives_equal_bytes_with_one_worker_and_with_four(served, serve):
    lone = serve(STREAMS, workers=1)
    for name in list(STREAMS)[:10]:
        path = f"/v1/streams/{name}/batches?epochs=2&batch_size=7"
        ours, theirs = ([frame.bytes for frame in frames(service.get(path))] for service in (served, lone))
        assert ours == theirs and len(ours) > 16, name


@pytest.mark.parametrize("name", ["reseeding", "noise", "plain"])
def test_draws_differ_across_samples_and_epochs(served, name):
    draws = np.concatenate(two_epochs(served, name)).ravel()
    assert len(set(draws)) == len(draws)


def test_draws_differ_between_streams_and_stages(served):
    numbers, twin = two_epochs(served, "numbers")[0], two_epochs(served, "twin")[0]
    assert len({*numbers["numpy"], *numbers["jitter"], *twin["numpy"]}) == 3 * 103
    assert (numbers["id"] == twin["id"] * 2).all()


def test_deterministic_code_gives_a_sample_that_depends_on_its_id_alone(served):
    first, second = two_epochs(served, "fixed")
    assert (first == second).all() and len(set(first.ravel())) == 150


def test_collate_replaces_stacking(served):
    with Loader(served.url, "collated", batch_size=3, shuffle=False) as loader:
        batch, other = loader[0], loader[1]
    assert batch["tokens"].tolist() == [[-1, -1], [0, -1], [0, 1]] and batch["names"] == ["né 0", "né 1", "né 2"]
    assert batch["mix"].shape == () and batch["mix"] != other["mix"]


def test_shared_memory_in_user_code_cannot_spoil_a_batch(served):
    assert two_epochs(served, "reusing")[0]["x"][:, 0].tolist() == list(range(103))
    with Loader(served.url, "holding", batch_size=200, shuffle=False) as loader:
        assert all(loader[step]["x"][:, 0].tolist() == list(range(1000, 1103)) for step in range(9))


def test_mistakes_in_user_code_are_named_and_never_skipped(served):
    with pytest.raises(batchwell.ConfigError, match="forget_to_return returned None"):
        two_epochs(served, "forgetful")
    with pytest.raises(batchwell.SampleError, match=r"samples 0 and 1 differ in structure.*tokens/0.*ragged"):
        two_epochs(served, "uneven")


def test_workers_have_one_thread_each(served):
    assert two_epochs(served, "surroundings")[0]["threads"][0] == "1"


def write_project(folder, value):
    folder.mkdir(exist_ok=True)
    for name in ("service", "workers", "utils"):
        (folder / f"{name}.py").write_text(f"VALUE = {value}\n")
    (folder / "data.py").write_text(
        "import service, workers\ndef make():\n    import utils\n"
        "    return service.VALUE + workers.VALUE + utils.VALUE\n"
    )
    return {"source": {"type": "function", "call": str(folder / "data.py:make"), "samples": 9}}


def test_the_users_own_modules_are_imported_and_edits_do_not_reach_a_running_service(serve, tmp_path):
    served = serve({"s": write_project(tmp_path / "code", 1)}, workers=1)
    fingerprint = served.json("/v1/streams/s?fields=false")["fingerprint"]
    write_project(tmp_path / "code", 2)
    with Loader(served.url, batch_size=1) as loader:
        assert loader[0].tolist() == [3]
        served.workers()[0].kill()
        assert loader[1].tolist() == [3] and served.metric("workers/restarts") == 1
        served.restart()
        with pytest.raises(batchwell.StreamChanged, match=fingerprint):
            loader[2]


def test_the_fingerprint_follows_imported_files_and_not_their_place(tmp_path):
    def fingerprint(folder):
        source = {"type": "function", "call": str(folder / "data.py:make"), "samples": 9}
        with batchwell.serve({"streams": {"s": {"source": source}}}, workers=1) as service:
            return Loader(service.url).state_dict()["fingerprint"]

    write_project(tmp_path / "a", 1)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (copy / "unrelated.py").write_text("x = 1\n")
    original = fingerprint(tmp_path / "a")
    assert fingerprint(copy) == original
    (copy / "utils.py").write_text("VALUE = 5\n")
    assert fingerprint(copy) != original


def test_two_helpers_of_one_name_are_refused_rather_than_confused(tmp_path):
    streams = {"a": write_project(tmp_path / "a", 1), "b": write_project(tmp_path / "b", 2)}
    with pytest.raises(batchwell.ConfigError, match="both imported as"):
        batchwell.serve({"streams": streams}, workers=1)


def test_local_takes_closures_lambdas_and_classes_of_no_module():
    offset, table = 100, np.arange(20_000).reshape(-1, 1000)

    class Rows:
        def __len__(self):
            return 20

        def __getitem__(self, id):
            return {"x": table[id, 0] + offset}

    options = {"ops": [lambda sample: sample["x"] * 2], "collate_fn": lambda samples: {"all": np.array(samples)}}
    with batchwell.local(Rows(), batch_size=8, workers=2, shuffle=False, **options) as loader:
        assert [x for batch in loader for x in batch["all"]] == [2 * (1000 * id + 100) for id in range(20)]
        processes = [psutil.Process(loader.service.pid), *psutil.Process(loader.service.pid).children()]
        with pytest.raises(batchwell.RequestError, match="token is missing"):
            len(Loader(loader.service.url))
    assert len(processes) == 3 and all(map(is_gone, processes)) and loader.state_dict()["epoch"] == 1


@pytest.mark.slow
def test_locals_fingerprint_is_the_class_the_length_and_the_version():
    def fingerprint(dataset, **options):
        with batchwell.local(dataset, workers=1, **options) as loader:
            return loader.state_dict()["fingerprint"]

    original = fingerprint([1, 2])
    assert fingerprint([3, 4]) == original
    assert original not in (fingerprint((1, 2)), fingerprint([1, 2, 3]), fingerprint([1, 2], version="b"))


def test_local_refuses_at_once_and_by_name():
    class Locked(list):
        def __init__(self):
            self.parts = {"guard": threading.Lock()}

    with pytest.raises(batchwell.ConfigError, match=r"dataset.parts\['guard'\] \(a lock\) cannot be sent"):
        batchwell.local(Locked())
    with pytest.raises(batchwell.ConfigError, match="num_workers contradicts workers"):
        batchwell.local([1], num_workers=2, workers=1)
    with pytest.raises(batchwell.ConfigError, match="__len__ and __getitem__"):
        batchwell.local(iter([1]))


def test_a_script_needs_no_main_guard_and_its_death_ends_the_service(tmp_path):
    (tmp_path / "utils.py").write_text("def double(x):\n    return 2 * x\n")
    script = """
        import sys, batchwell, utils
        class Doubles:
            def __len__(self): return 4
            def __getitem__(self, id): return utils.double(id)
        loader = batchwell.local(Doubles(), shuffle=False, workers=2)
        print(loader[0].tolist(), [name for name in sys.modules if name.startswith("batchwell_")], flush=True)
        sys.stdin.read()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": os.sep}
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], **pipes) as trainer:
        assert trainer.stdout.readline() == "[0, 2, 4, 6] []\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert len(family) == 3 and eventually(lambda: all(map(is_gone, family)))


def test_reseed_is_found_behind_a_wrapper():
    class Own:
        def reseed(self, seed):
            self.rng = np.random.default_rng(seed)

    class Wrapper:
        def __init__(self):
            self.parts = [Own()]

        def __len__(self):
            return 9

        def __getitem__(self, id):
            return self.parts[0].rng.random()

    with batchwell.local(Wrapper(), workers=1) as loader:
        assert len(set(loader[0])) == 9


def test_paths_lists_of_words_and_lists_of_numbers(tmp_path):
    samples = [{"file": tmp_path / "a", "words": ["to", "be"]}, {"file": tmp_path / "b", "words": []}]
    with batchwell.local(samples, ragged=["words"], shuffle=False, workers=1) as loader:
        assert loader[0] == {"file": [str(tmp_path / "a"), str(tmp_path / "b")], "words": [["to", "be"], []]}
    with batchwell.local([3, 4], collate=lambda samples: {"all": samples}, shuffle=False, workers=1) as loader:
        assert loader[0]["all"].tolist() == [3, 4]


def test_local_maps_a_mapped_array_again_and_a_dropped_loader_ends_its_service(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(1 << 20).reshape(-1, 4))
    view = np.load(tmp_path / "x.npy", mmap_mode="r")[1000::2, ::-1]
    with pickled_objects.pack({"x": view}) as file:
        assert os.fstat(file.fileno()).st_size < view.nbytes // 10
    loader = batchwell.local(view, shuffle=False, workers=1)
    assert (loader[0] == view[:64]).all()
    service = psutil.Process(loader.service.pid)
    del loader
    assert is_gone(service)


def test_two_packages_of_one_name_are_refused_too(tmp_path):
    streams = {}
    for name in "ab":
        (tmp_path / name / "lib").mkdir(parents=True)
        (tmp_path / name / "lib" / "values.py").write_text(f"VALUE = {name!r}\n")
        (tmp_path / name / "data.py").write_text("from lib.values import VALUE\ndef make():\n    return VALUE\n")
        streams[name] = {"source": {"type": "function", "call": str(tmp_path / name / "data.py:make"), "samples": 1}}
    with pytest.raises(batchwell.ConfigError, match="both imported as 'lib'"):
        batchwell.serve({"streams": streams}, workers=1)


def test_a_forgotten_argument_is_not_given_the_generator(tmp_path):
    with pytest.raises(batchwell.ConfigError, match="missing a required argument: 'size'"):
        batchwell.local([1], ops=[lambda sample, size: sample], workers=1)


def test_only_deterministic_code_is_asked_for_many_samples_and_a_bad_id_is_still_found():
    random, fixed = (Inline(None, None, stream=cast("Many") | {"deterministic": flag}) for flag in (False, True))
    assert (random.lists(batch_size=5)["together"], fixed.lists(batch_size=5)["together"]) == ([1] * 5, [5] * 5)
    with pytest.raises(batchwell.SampleError, match="id 7"):
        fixed.all()


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (http.client.IncompleteRead(b"", 90), True),
        (urllib.error.ContentTooShortError("retrieval incomplete: got only 1 out of 9 bytes", None), True),
        (urllib.error.URLError("timed out"), True),
        (urllib.error.URLError("unknown url type: htp"), False),
        (OSError("image file is truncated"), False),
    ],
)
def test_a_download_that_was_cut_is_no_bad_sample(error, passes):
    assert is_transient(error) == passes


def test_a_module_that_only_a_sample_imports_is_warned_of_once_edited(serve, tmp_path):
    (tmp_path / "plug.py").write_text("K = 1\n")
    (tmp_path / "data.py").write_text("def make():\n    return __import__('plug').K\n")
    served = serve({"s": {"source": {"type": "function", "call": "data.py:make", "samples": 9}}}, workers=1)
    with Loader(served.url, batch_size=1) as loader:
        assert loader[0].tolist() == [1]
        (tmp_path / "plug.py").write_text("K = 22\n")
        served.workers()[0].kill()
        assert "plug.py" not in served.log and loader[1].tolist() == [22]
    assert "plug.py was written after the service started" in served.log
