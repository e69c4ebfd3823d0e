"""What users have stored must go on opening. If one of these fails, mend the code, never the numbers."""

import hashlib
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from batchwell import Loader
from batchwell._wire.frame import read_frame
from support.inline import Inline
from support.public_face import broken, face
from support.release import RELEASES, epoch_ids, serve_rows
from support.service import Frame
from support.shards import write_tar

PIXELS = b"P6 4 4 255\n" + bytes(range(48))

SOURCES = {
    "table": ("a.csv", {}, "8a73c8c0c41511be6aa3ebb1", "dbab60d8c3c00ad3"),
    "tar": ("a.tar", {}, "fe0a1139a019e4d407647eb2", "9fadf5cade22b387"),
    "tokens": ("a.bin", {"dtype": "uint16", "length": 4}, "a64ff59798da3e51b66d2c23", "9ddcdfd2d15eab3a"),
    "arrays": ("a.npy", {"window": 2, "gap": [1, 3]}, "9c55b193f0d2c29e7593b82e", "8c40aa1bcf2bb079"),
    "frames": ("clips", {"window": 2, "gap": [1, 2]}, "e8e0d4ecf18a4928dd7b20f2", "78717e115bc28524"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_golden_fingerprints_and_frames(tmp_path, kind):
    (tmp_path / "a.csv").write_text("n,s\n" + "".join(f"{at}.5,x{at}\n" for at in range(9)))
    write_tar(tmp_path / "a.tar", {f"{at}.cls": b"%d" % at for at in range(9)})
    np.arange(40, dtype="<u2").tofile(tmp_path / "a.bin")
    np.save(tmp_path / "a.npy", np.arange(12, dtype="<i2"))
    for at in range(20):
        (folder := tmp_path / "clips" / str(at // 5)).mkdir(parents=True, exist_ok=True)
        (folder / f"{at}.ppm").write_bytes(PIXELS)
    path, keys, fingerprint, digest = SOURCES[kind]
    stream = Inline(kind, tmp_path / path, stream={"subset": "0%:75%"}, **keys)
    assert (stream.fingerprint, hashlib.sha256(stream.encoded(shuffle=True)).hexdigest()[:16]) == (fingerprint, digest)


@pytest.fixture(scope="module", params=sorted(RELEASES.glob("*/")), ids=lambda path: path.name)
def release(request, tmp_path_factory):
    """A release's files, and today's service over its data and its runs."""
    folder = tmp_path_factory.mktemp("release")
    runs = shutil.copytree(request.param / "runs", folder / "runs")
    (runs / "later").mkdir()
    (runs / "later" / "run.json").write_text('{"version": 99, "name": "later"}')
    served = serve_rows(folder / "rows", runs)
    yield request.param, served
    served.close()


def saved(folder, name):
    return json.loads((folder / name).read_text())


def test_every_name_argument_flag_key_route_and_code_is_still_there(release):
    assert broken(saved(release[0], "face.json"), face()) == []


def test_what_counts_as_a_break():
    promised = {"f": "", "f: a": "at 0, required", "f: b": "1"}
    assert broken(promised, promised | {"f: c": "None", "g": "", "g: a": "required"}) == []
    assert broken(promised, {"f": "", "f: b": "2", "f: c": "required"}) == ["f: a", "f: b", "f: c"]


def test_the_order(release):
    for each in saved(release[0], "order.json"):
        ids = each.pop("ids")
        assert epoch_ids(release[1].url, **each) == ids, each


def test_a_saved_state_leads_to_the_saved_frame(release):
    folder, served = release
    data = (folder / "resumed.frame").read_bytes()
    frame, independent = read_frame(io.BytesIO(data).readinto), Frame(io.BytesIO(data).read)
    with Loader(served.url, "plain", batch_size=4) as loader:
        loader.load_state_dict(saved(folder, "state.json"))
        batch = next(iter(loader))
        assert loader.info.ids == frame.header["ids"]
    np.testing.assert_equal(frame.fields, independent.data)
    np.testing.assert_equal(batch, independent.data)
    assert served.get(f"/v1/streams/plain/batches/{loader.info.step}?batch_size=4&seed=5") == data


def test_a_run_opens_whole_and_goes_on(release):
    folder, served = release
    (log,), (picture,) = (folder.glob(f"runs/*/{pattern}") for pattern in ("metrics.jsonl", "pictures/*.png"))
    about = served.json("/v1/runs/a%20run")
    assert [(point["metric"], point["value"]) for point in about["latest"]] == [("loss", 1), ("accuracy", 0.5)]
    assert (about["points"], about["series"][0]["loader"]["seed"]) == (4, "5")
    assert served.get(f"/v1/runs/a%20run/pictures/{about['pictures'][0]['file']}") == picture.read_bytes()
    served.post("/v1/runs/a%20run/metrics", line := b'{"metric": "loss", "value": 0, "step": 23}\n')
    assert served.get("/v1/runs/a%20run/metrics") == log.read_bytes() + line


def test_a_run_of_a_later_version_is_left_alone(release):
    assert [run["name"] for run in release[1].json("/v1/runs")] == ["a run"]
    assert "its version is 99, so it needs a newer batchwell" in release[1].log


def test_a_loader_that_the_first_release_pickled_goes_on(release):
    """It had taken two batches of 8 with the seed 3, from port 54321."""
    saved = (Path(__file__).parents[1] / "support" / "loader-0.1.0.pickle").read_bytes()
    with pickle.loads(saved.replace(b"54321", b"%d" % release[1].port)) as loader:
        next(iter(loader))
        assert type(loader) is Loader and loader.info.ids == [3, 25, 17, 2, 33, 22, 6, 39]
