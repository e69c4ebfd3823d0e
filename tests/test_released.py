"""What users have stored must go on opening. If one of these fails, mend the code, never the numbers."""

import hashlib
import inspect
import operator

import numpy as np
import pytest

import batchwell
from batchwell_service.runs import Runs
from support.inline import Inline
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


def test_a_run_as_version_1_stored_it(tmp_path):
    (folder := tmp_path / "my_run-0123456789abcdef" / "pictures").mkdir(parents=True)
    (folder / "epoch-2.png").write_bytes(b"png")
    first = b'{"metric": "loss", "value": 2.5, "step": 0}\n'
    (folder.parent / "metrics.jsonl").write_bytes(first + b'{"metric": "val_loss", "value": 1, "epoch": 2}\n')
    (folder.parent / "run.json").write_text(
        '{"version": 1, "name": "my run", "series": [{"from_byte": 0, "loader": {"stream": "s"}}], "bytes": 44, '
        '"points": 1, "latest": [{"metric": "loss", "value": 2.5, "step": 0}]}'
    )
    (runs := Runs(tmp_path)).read()
    about = runs["my run"].describe()
    assert about["latest"] == [
        {"metric": "loss", "value": 2.5, "step": 0},
        {"metric": "val_loss", "value": 1, "epoch": 2},
    ]
    assert (about["points"], about["pictures"][0]["epoch"], about["series"][0]["loader"]) == (2, 2, {"stream": "s"})


LOADER = (
    "url stream * batch_size rank world_size seed shuffle last output device pin_memory transform with_info transport "
    "compress token prefetch timeout ca"
)
SIGNATURES = {
    "Loader": LOADER,
    "AsyncLoader": LOADER,
    "Loader.load_state_dict": "self state strict",
    "Loader.set_epoch": "self epoch",
    "Loader.fetch": "self step",
    "Info": "step epoch offset ids valid replaced origins",
    "serve": "config * server",
    "local": "dataset batch_size * ops collate collate_fn options",
    "Graph": "url name * token timeout ca",
    "AsyncGraph": "url name * token timeout ca",
    "Reporter": "run service * logdir limit_images preview_every stdout token ca",
    "Reporter.log": "self values * step epoch more",
    "Reporter.show": "self inputs outputs * epoch classes",
    "Reporter.preview": "self loader predict * epoch step",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_that_worked_still_binds(name):
    parameters = inspect.signature(operator.attrgetter(name)(batchwell)).parameters
    by_place, _, by_name = (part.split() for part in SIGNATURES[name].partition("*"))
    assert list(parameters)[: len(by_place)] == by_place and set(by_name) <= set(parameters)
    assert all(each.default is not each.empty for key, each in parameters.items() if key not in by_place + by_name)
