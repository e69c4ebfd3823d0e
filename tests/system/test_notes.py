"""Notes on the user's data reach someone who only calls `local()` or `serve()`, once each."""

import contextlib
import io
import subprocess
import sys

import numpy as np
import pytest

import batchwell
from support.inline import photo_folder

LEFT_OUT = "left out files that are not named as images"
NOTING = """
from batchwell_workers.runtime import notes

class Rows:
    def __init__(self, early=False, fails=False):
        self.fails = fails
        if early:
            notes.add("made early")

    def __len__(self):
        return 8

    def __getitem__(self, id):
        notes.add("read late")
        return 1 // (not self.fails)
"""


@pytest.fixture
def photos(tmp_path):
    (photo_folder(tmp_path / "photos", 4) / "cat" / "readme.txt").touch()
    return tmp_path / "photos"


def noting(folder, **args):
    (folder / "noting.py").write_text(NOTING)
    return {"source": {"type": "dataset", "call": f"{folder}/noting.py:Rows", "args": args}, "batch_size": 1}


def test_a_script_shows_a_start_up_note_once(photos):
    script = "import batchwell, sys; batchwell.serve(sys.argv[1], workers=2)"
    done = subprocess.run([sys.executable, "-c", script, photos], capture_output=True, text=True, check=True)
    assert done.stderr.count(LEFT_OUT) == 1 and done.stderr.count("\n") == 1 and not done.stdout


def test_a_notebook_shows_start_up_notes_before_the_call_returns(photos, capfd):
    with contextlib.redirect_stderr(io.StringIO()) as cell, batchwell.serve(photos, workers=1):
        assert cell.getvalue().count(LEFT_OUT) == 1
    assert not capfd.readouterr().err


def test_a_notebook_shows_a_note_from_reading_once():
    rows = [(np.zeros((8, 8, 3), np.uint8), {"boxes": np.array([[1, 2, 5, 6]], np.float32)})] * 8
    flip = {"op": "flip", "p": 1, "field": "0"}
    with contextlib.redirect_stderr(io.StringIO()) as cell, batchwell.local(rows, 1, ops=[flip], workers=2) as loader:
        assert len([*loader, *loader]) == 16
    assert cell.getvalue().count("set annotations") == 1


def test_a_note_of_the_start_names_its_own_stream_and_one_beside_an_error_is_not_lost(tmp_path, capsys):
    streams = {"a": noting(tmp_path, early=True), "b": noting(tmp_path, fails=True)}
    with batchwell.serve({"streams": streams}, workers=2) as service, batchwell.Loader(service.url, "b") as loader:
        assert capsys.readouterr().err == "batchwell: warning: stream a: made early\n"
        for step in range(4):
            with pytest.raises(batchwell.SampleError):
                loader[step]
    log = capsys.readouterr().err
    assert log.count("stream b: read late") == 1 and "made early" not in log
