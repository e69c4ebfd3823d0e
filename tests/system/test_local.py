"""`local()` in a DataLoader's place: in the user's script, beside the user's modules, with the user's habits."""

import importlib.util
import subprocess
import sys
import textwrap
from collections import UserList
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import batchwell
from batchwell import Loader
from batchwell_workers.batches.collate import stack, to_row
from support.service import eventually, is_gone

URL = "http://127.0.0.1:1"
DATA = """
    import argparse
    from config import CFG, cfg
    import config

    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=int, default=1)
    args = parser.parse_args()
    config.SIZE *= 2

    class Data:
        def __len__(self):
            return 1

        def __getitem__(self, id):
            return [args.scale, config.SIZE, CFG.depth, cfg.train["width"], config.lookup(), config.is_unset()]
"""
CONFIG = """
    import dataclasses, threading

    SIZE, LOCK, MODELS, _was_patched = 1, threading.Lock(), {}, False

    class Unset:
        pass

    UNSET = Unset()

    def is_unset(value=UNSET):
        return int(value is UNSET and not _was_patched)

    class CFG:
        depth = 1

    @dataclasses.dataclass
    class Config:
        train: dict

    cfg, loaded, table = Config({"width": 1}), False, None

    def lookup():
        global loaded, table
        if not loaded:
            loaded, table = True, lambda: 6
        return table()
"""


def run(folder, changes):
    script = f"""
        import batchwell, config, data
        {changes}
        with batchwell.local(data.Data(), workers=1) as loader:
            print(*(int(field[0]) for field in loader[0]))
    """
    for name, text in {"data": DATA, "config": CONFIG, "train": script}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    done = subprocess.run([sys.executable, folder / "train.py", "--scale", "2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def test_workers_have_the_scripts_arguments_and_imports_that_change_each_other_are_no_warning(tmp_path):
    changes = "config._was_patched, config.MODELS['net'] = True, print"
    assert run(tmp_path, changes) == ("2 2 1 1 6 1", "")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ("config.SIZE, config.CFG.depth = 3, 4", "config.SIZE, config.CFG.depth"),
        ("config.cfg.train['width'], config.lookup = 5, lambda: 7", "config.cfg, config.lookup, data.cfg"),
    ],
)
def test_settings_that_the_script_has_changed_are_named(tmp_path, changes, named):
    values, log = run(tmp_path, changes)
    assert values == "2 2 1 1 6 1" and log.count(f"differ from the script in {named}. ") == 1


@pytest.mark.parametrize("name", ["under_another_name", "package.rows", "bare_folder.rows"])
def test_a_dataset_from_a_module_that_its_name_does_not_find(tmp_path, monkeypatch, name):
    for file in ("rows.py", "package/rows.py", "bare_folder/rows.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("class Rows(list):\n    def __getitem__(self, id):\n        return id + 7\n")
    (tmp_path / "package" / "__init__.py").touch()
    if "." in name:
        with monkeypatch.context() as briefly:
            briefly.syspath_prepend(tmp_path)
            module = importlib.import_module(name)
    else:
        spec = importlib.util.spec_from_file_location(name, tmp_path / "rows.py")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    rows = module.Rows([None])
    with batchwell.local(rows, workers=1) as loader:
        assert loader[0].tolist() == [7]


def detections(count):
    target = {"boxes": np.array([[1, 2, 5, 6]], np.float32), "crowd": None}
    return [(np.zeros((8, 9 + id, 3), np.uint8), target | {"file": f"{id}.jpg"}) for id in range(count)]


def test_targets_that_a_collate_keeps_apart_keep_their_own_text():
    def collate(samples):
        return *zip(*samples, strict=True), "detect"

    with batchwell.local(detections(4), 3, shuffle=False, collate_fn=collate, workers=1) as loader:
        (_, targets, task), (_, last, _) = loader
    assert [(each["file"], each["crowd"]) for each in targets + last] == [(f"{id}.jpg", None) for id in range(4)]
    assert task == ["detect"] * 3


def test_inputs_and_labels_are_not_taken_for_the_samples_of_a_batch_of_two():
    def collate(samples):
        return {"x": np.array(samples), "split": "train"}, {"y": np.array(samples), "task": "count"}

    with batchwell.local(range(5), 3, collate_fn=collate, workers=1) as loader:
        assert [inputs["split"] for inputs, _ in loader] == [["train"] * 3, ["train"] * 2]


@pytest.mark.slow
@pytest.mark.parametrize(("annotations", "left", "warnings"), [(None, 1, 1), ({"1/boxes": "boxes"}, 4, 0), ({}, 1, 0)])
def test_boxes_that_stay_behind_their_image_are_named(capfd, annotations, left, warnings):
    options = {"ops": [{"op": "flip", "p": 1, "field": "0"}], "annotations": annotations, "workers": 1}
    with batchwell.local(detections(3), 1, shuffle=False, **options) as loader:
        assert [target["boxes"][0, 0, 0] - id * (left > 1) for id, (_, target) in enumerate(loader)] == [left] * 3
    assert capfd.readouterr().err.count('set annotations = { "1/boxes" = "boxes" }') == warnings


def test_a_whole_number_is_not_rounded_for_the_floats_beside_it():
    with pytest.raises(batchwell.SampleError, match="too long for a float"):
        stack([to_row(value, ()) for value in (2**53 + 1, 0.5)], [0, 1], ())


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Loader(URL, num_workers=4), "The service has the workers"),
        (lambda: Loader(URL, drop_last=True), 'last="drop"'),
        (lambda: Loader(URL, collate_fn=list), "`collate` in its config"),
        (lambda: Loader(URL, batchsize=4), "Did you mean 'batch_size'"),
        (lambda: Loader(URL, 4), "batch_size=4"),
        (lambda: Loader([0, 1]), r"batchwell.local\(\)"),
        (lambda: Loader(np.zeros(3)), r"batchwell.local\(\)"),
        (lambda: Loader("examples/frameworks/shapes.toml"), r"batchwell.serve\(\)"),
        (lambda: batchwell.local(UserList), r"UserList\(...\)"),
        (lambda: batchwell.local(SimpleNamespace(dataset=[1])), r"its \.dataset"),
        (lambda: batchwell.local({"x": np.zeros(3), "y": np.zeros(3)}), "is a dict"),
    ],
)
def test_a_habit_from_dataloader_gets_its_fix(mistake, fix):
    with pytest.raises(batchwell.ConfigError, match=fix):
        mistake()


def test_the_service_ends_when_local_fails_after_starting_it(monkeypatch):
    monkeypatch.setattr("batchwell._local.local_loader.ChangeWatch", None)
    before = psutil.Process().children()
    with pytest.raises(TypeError) as kept:  # its traceback keeps the service from being collected
        batchwell.local([1, 2, 3], workers=1)
    assert kept.traceback and psutil.Process().children() == before


def test_the_service_ends_with_a_killed_trainer_whose_fork_lives_on():
    script = """if True:
        import batchwell, os, sys
        loader = batchwell.local([1, 2, 3], workers=1)
        if os.fork():
            print(loader.service.pid, flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        service = psutil.Process(int(trainer.stdout.readline()))
        trainer.kill()
        eventually(lambda: is_gone(service))


def test_one_of_chooses_among_functions():
    choice = {"op": "one_of", "ops": [lambda number: number + 1, {"op": "call", "call": lambda number: number + 2}]}
    with batchwell.local([0] * 32, ops=[choice], workers=1) as loader:
        assert set(loader[0].tolist()) == {1, 2}
