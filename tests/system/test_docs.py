"""Every example in the README, the docs and config/ runs."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import batchwell
from batchwell import Loader
from support.service import Served

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, text) for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]
    return [pytest.param(text, id=page.stem) for page, text in found]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The README's own server."""
    target = re.search(r"\nbatchwell serve (\S+)", PAGES[0].read_text())[1]
    folder = tmp_path_factory.mktemp("service")
    served = Served(folder, ROOT / target, env={"BATCHWELL_SERVER_RUNS": str(folder)})
    yield served
    served.close()


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_python(served, code):
    command = [sys.executable, "-c", code.replace("8470", str(served.port))]
    assert subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.slow
def test_curl(served, tmp_path):
    for line in re.findall(r"^curl .*", (ROOT / "docs" / "protocol.md").read_text(), re.M):
        subprocess.run([*shlex.split(line.replace("8470", str(served.port))), "-sf"], cwd=tmp_path, check=True)
    with np.load(tmp_path / "batch.npz") as batch:
        assert batch["image"].shape == (8, 224, 224, 3) and (tmp_path / "batch.png").read_bytes().startswith(b"\x89PNG")


def assert_serves(config):
    with batchwell.serve(config, workers=1) as service:
        for name in re.findall(r"^\[streams\.(\w+)\]", config.read_text(), re.M):
            with Loader(service.url, name) as loader:
                assert list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("text", blocks("toml"))
def test_toml(tmp_path, text):
    for name in ("data", "sources.py"):
        (tmp_path / name).symlink_to(ROOT / "examples" / name)
    (tmp_path / "a.toml").write_text(text)
    assert_serves(tmp_path / "a.toml")


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted((ROOT / "config").glob("*.toml")), ids=lambda path: path.name)
def test_configs(config):
    assert_serves(config)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or re.search(f"^#+ {anchor.replace('-', ',?.')}$", target.read_text(), re.M | re.I), anchor


def test_the_index_leads_to_every_page():
    index = ROOT / "docs" / "README.md"
    assert [page.name for page in PAGES[1:] if page != index and f"]({page.name})" not in index.read_text()] == []


def test_the_architecture_names_every_part_of_each_package_and_nothing_else():
    page = (ROOT / "docs/architecture.md").read_text()
    tables = dict(re.findall(r"^\| `(\w+/batchwell\w*)` \|.*\n((?:\|.*\n)+)", page, re.M))
    assert len(tables) == 3
    for package, table in tables.items():
        parts = [*(ROOT / package).glob("*.py"), *(file.parent for file in (ROOT / package).glob("*/*.[pj][ys]"))]
        names = {part.name + ("/" if part.is_dir() else "") for part in parts} - {"__init__.py", "__main__.py"}
        assert not [name for name in names if f"`{name}`" not in table], package
    roots = [ROOT, *(ROOT / package for package in tables)]
    paths = re.findall(r"`(\w+\.py|\w+/[\w./]*)`", page)
    assert paths and not [path for path in paths if not any((root / path).exists() for root in roots)]


def test_the_contributors_op_and_source_each_take_a_file_and_a_line(tmp_path):
    package = shutil.copytree(ROOT / "workers", tmp_path / "workers") / "batchwell_workers"
    for code in re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "contributing.md").read_text(), re.S):
        path, line = re.match(r"# (\S+), and the line (.*)", code).groups()
        (package / path).write_text(code)
        table = (package / path).with_name("__init__.py")
        table.write_text(table.read_text().replace(" = {\n", f" = {{\n    {line}\n", 1))
    stream = {"source": {"type": "ramp", "samples": 3}, "ops": [{"op": "invert", "field": "x"}], "shuffle": False}
    served = Served(
        tmp_path,
        {"s": stream},
        workers=1,
        env={"PYTHONPATH": os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")])},
    )
    with contextlib.closing(served), Loader(served.url) as loader:
        assert loader[0]["x"].tolist() == [255, 254, 253]
