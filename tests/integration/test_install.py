"""The package as a user installs it: outside the checkout, and with no extra."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from batchwell import Loader
from support.inline import photo_folder

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-index", "--find-links", ROOT / ".venv" / "wheels"]  # `make integration` fills it


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_demo_and_serve_run(tmp_path, form):
    def run(*words, cwd=tmp_path):
        return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if form == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", copy)
        (package,) = tmp_path.glob("batchwell-*.whl")
    else:
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "A copy"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", *OFFLINE, package)
    shutil.rmtree(copy)

    assert '"metric": "val_accuracy"' in run("env/bin/batchwell", "demo")
    command = ["env/bin/batchwell", "serve", photo_folder(tmp_path / "photos"), "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as service:
        try:
            with Loader(service.stdout.readline().split()[-1]) as loader:
                assert loader[0]["image"].shape == (12, 224, 224, 3)
        finally:
            service.terminate()
    assert service.returncode == 0
