import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import batchwell
from batchwell import ConfigError, Loader
from batchwell_service.commands.check_inline import check_inline
from batchwell_service.config.settings import Document, configure
from batchwell_service.config.target import read_target
from support.inline import photo_folder
from support.service import CAST, COMMAND, cast, eventually, run, write_config

IMAGES = 'source = { type = "images", path = "photos" }'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[streams.a]\nsource = { type = "images", path = "empty" }', "streams.a.source.*empty holds no images"),
        ('[streams.a]\nsource = { type = "image", path = "photos" }', "streams.a.source.*Did you mean 'images'"),
        ('[streams.a]\nsource = { type = "images", pth = "photos" }', "streams.a.source.*'pth'. Did you mean 'path'"),
        (f'[streams.a]\n{IMAGES}\nops = [{{ op = "resize" }}]', r"streams.a.ops\[0\] needs the key 'size'"),
        (f'[streams.a]\n{IMAGES}\nops = [{{ op = "resize", size = "8" }}]', r"ops\[0\].size is '8'.*whole number"),
        (f'[streams.a]\n{IMAGES}\nops = ["flip"]', r"ops\[0\] is 'flip'.*key 'op'"),
        (f'[streams.a]\n{IMAGES}\nragged = ["imgae"]', "ragged.*Did you mean 'image'"),
        ('[streams.a]\nsource = { type = "dataset", call = "none.py:x" }', "streams.a.source.*cannot read .*none.py"),
        (f'[streams.a]\nsource = {{ type = "dataset", call = "{CAST}:Numbrs" }}', "Did you mean 'Numbers'"),
        (
            f'[streams.a]\n{IMAGES}\ncollate = "{CAST}:plain_noise"',
            "streams.a.collate.*cannot be called with 1 argument",
        ),
    ],
)
def test_a_bad_stream_names_the_file_the_key_and_the_fix(tmp_path, monkeypatch, text, words):
    photo_folder(tmp_path / "photos", 2)
    (tmp_path / "empty").mkdir()
    (tmp_path / "mine.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["batchwell"])
    with pytest.raises(ConfigError, match=f"(?s)mine.toml: .*{words}"):
        check_inline(configure(read_target("mine.toml"), {}), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            '[streams.a]\nsource = { type = "images", path = "fotos" }',
            "streams.a.source.*'fotos'.*relative path starts at",
        ),
        (f'[streams.a]\n{IMAGES}\nops = [{{ op = "flip", field = "img" }}]', r"ops\[0\].*no field 'img'.*'image'"),
        ('[streams.a]\nsource = { type = "dataset", call = "bad.py:x" }', "streams.a.source.*No module named 'absent'"),
        ('[streams.a]\nsource = { type = "dataset", call = "crash.py:x" }', "exited with status 9 while it opened"),
    ],
)
def test_a_bad_stream_exits_2_with_the_file_the_key_and_the_fix(tmp_path, text, words):
    photo_folder(tmp_path / "photos", 2)
    (tmp_path / "bad.py").write_text("import absent\n")
    (tmp_path / "crash.py").write_text("import os\nos._exit(9)\n")
    (tmp_path / "mine.toml").write_text(text)
    result = run("serve", tmp_path / "mine.toml", "--port", 0, "--workers", 1)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.search(f"(?s)mine.toml: .*{words}", result.stderr) and "batchwell_" not in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            f"[streams.a]\n{IMAGES}\nbatchsize = 3",
            "streams.a has an unknown key 'batchsize'. Did you mean 'batch_size'",
        ),
        (f'[streams.a]\n{IMAGES}\nbatch_size = "3"', "streams.a.batch_size is '3'; it must be a whole number"),
        (f"[streams.a]\n{IMAGES}\nbatch_size = 0", "batch_size is 0; it must be a whole number from 1"),
        (f'[streams.a]\n{IMAGES}\non_error = "skipp"', "on_error is 'skipp'.*Did you mean 'skip'"),
        (f"[streams.a]\n{IMAGES}\nshuffle = True", "line 3.*lower case"),
        (f"[streams.a]\n{IMAGES}\nlast = keep", "Text needs quotes"),
        (f"[streams.a]\n{IMAGES}\nlast = “keep”", "straight quotes"),
        ('[streams.a]\nsource = { type = "images", path = "C:\\Users" }', "backslash"),
        (f"[stream.a]\n{IMAGES}", "Did you mean 'streams'"),
        (f"[streams]\n{IMAGES}", r"Write \[streams.train\]"),
        (f'[streams."a/b"]\n{IMAGES}', "stream name 'a/b'"),
        (f'[server]\nmemory = "lots"\n[streams.a]\n{IMAGES}', "memory is 'lots'; write it like"),
        (f"[server]\nworkers = 0\n[streams.a]\n{IMAGES}", "workers is 0"),
        (f"[server]\nport = 70000\n[streams.a]\n{IMAGES}", "server.port is 70000"),
        ("", "no stream is defined"),
        ("a = " + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(16),
)
def test_a_bad_config_says_what_and_how(tmp_path, text, words):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"(?s)mine.toml.*{words}"):
        configure(read_target(str(tmp_path / "mine.toml")), {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_as_windows_saves_it(tmp_path, encoding, newline):
    (tmp_path / "a.TOML").write_bytes(
        f'# é\n[streams."é"]\n{IMAGES}\nversion = "é"\n'.replace("\n", newline).encode(encoding)
    )
    assert configure(read_target(str(tmp_path / "a.TOML")), {}).streams["é"].version == "é"


def test_flags_beat_variables_which_beat_the_config(monkeypatch):
    document = Document(
        {"server": {"port": 1, "queue": 1, "workers": 1}, "streams": {"a": cast("Numbers")}}, Path(), ""
    )
    for name, value in {"SERVER_PORT": "2", "SERVER_QUEUE": "2", "SERVER_MEMORY": "1.5GB", "PORT": "tcp://x"}.items():
        monkeypatch.setenv(f"BATCHWELL_{name}", value)
    server = configure(document, {"port": 3}).server
    assert (server.port, server.queue, server.workers, server.memory_bytes) == (3, 2, 1, 1_500_000_000)
    monkeypatch.setenv("BATCHWELL_SERVER_WORKRS", "2")
    with pytest.raises(ConfigError, match="BATCHWELL_SERVER_WORKRS.*Did you mean 'workers'"):
        configure(document, {})


@pytest.mark.parametrize(
    ("target", "words"), [("fotos", "Did you mean 'photos'"), ("empty", "holds no files"), ("a.py", "a.py:MyDataset")]
)
def test_a_bad_target(tmp_path, target, words):
    for folder in ("photos", "empty"):
        (tmp_path / folder).mkdir()
    (tmp_path / "a.py").touch()
    result = run("serve", target, cwd=tmp_path)
    assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_folder_of_splits_is_served_and_pulled(serve, tmp_path):
    photo_folder(tmp_path / "data" / "train", 6, ["a", "b", "c"])
    photo_folder(tmp_path / "data" / "val", 2, ["b", "c"])
    served = serve(tmp_path / "data")
    assert served.ready_line == f"batchwell: serving on http://127.0.0.1:{served.port}\n"
    with Loader(served.url) as train, Loader(served.url, "val") as val:
        assert train[0]["image"].shape == (6, 224, 224, 3) and train.classes == val.classes == ["a", "b", "c"]
        assert val[0]["label"].tolist() == [1, 2] and (val[0]["image"] == val[1]["image"]).all()
    assert "3 batches, 18 samples" in run("pull", served.url, "--epochs", 3, "--transport", "ws").stdout
    assert run("pull", served.url, "nothing").returncode == 2
    taken = run("serve", tmp_path / "data", "--port", served.port)
    assert taken.returncode == 1 and "--port 0" in taken.stderr
    served.kill()
    assert run("pull", served.url, "--timeout", 0.2).returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--inline"]])
def test_check_prints_fields_and_speed(tmp_path, flags):
    np.save(tmp_path / "x.npy", np.zeros((9, 2, 3), np.float32))
    for target, field in ((tmp_path / "x.npy", r"x +float32 +2×3"), (f"{CAST}:Tuples", r"0 +uint8 +2×2")):
        result = run("check", target, *flags)
        assert result.returncode == 0 and re.search(f"(?s){field}.*samples/s.*No problems", result.stdout)


def test_check_finds_failures_and_code_that_is_not_reproducible(tmp_path):
    result = run("check", write_config(tmp_path, {"a": cast("Clocked"), "b": cast("Faulty", fault="complain")}))
    assert result.returncode == 2
    assert re.search(r"(?s)not reproducible.*field when.*reseed.*id 17.*in complain.*2 problems", result.stdout)


def test_a_debugger_works_under_check_inline(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class D(list):\n    def __len__(self):\n        secret = 6 * 7\n        breakpoint()\n        return 0\n"
    )
    assert "(Pdb) 42" in run("check", "mine.py:D", "--inline", cwd=tmp_path, input="secret\nc\n").stdout


def test_long_work_draws_a_bar_on_a_terminal(tmp_path, serve):
    served = serve({"s": cast("Numbers")})
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "pull", served.url, "--seconds", "60"], stderr=theirs, stdout=subprocess.PIPE
    ) as pull:
        os.close(theirs)
        shown = b""
        while not re.search(rb"pulling.*\d%", shown):
            shown += os.read(ours, 4096)
        pull.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while os.read(ours, 4096):  # a terminal that nobody reads blocks its writer
                pass
        took = re.search(rb"in ([\d.]+) s .*samples/s", pull.stdout.read())
        assert took and float(took[1]) < 60  # ended by the interrupt
    os.close(ours)


@pytest.mark.slow
def test_the_demo_learns_and_can_keep_serving(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*COMMAND, "demo", "--keep-serving"], stdout=subprocess.PIPE, text=True, env=environment
    ) as demo:
        try:
            lines = []
            while (line := demo.stdout.readline()).startswith("{"):
                lines.append(json.loads(line))
            with Loader(line.split()[-1], "val") as loader:
                assert loader.classes == ["circle", "cross", "square", "triangle"]
            with urllib.request.urlopen(f"{line.split()[-1]}/v1/runs/demo/metrics?format=json") as kept:
                assert json.load(kept) == lines
        finally:
            demo.terminate()
    assert demo.returncode == 0 and not list(tmp_path.iterdir())
    assert all(line.keys() == {"metric", "value", "epoch"} for line in lines)
    losses, accuracy = (
        [line["value"] for line in lines if line["metric"] == name] for name in ("loss", "val_accuracy")
    )
    assert losses[-1] < losses[0] / 4 and accuracy[-1] > 0.9


@pytest.mark.slow
def test_check_all_lists_every_bad_sample_and_what_cannot_share_a_batch(tmp_path):
    photos = photo_folder(tmp_path / "photos", 30)
    for name in ("cat/004.jpg", "dog/029.jpg"):
        (photos / name).write_bytes(b"")
    source, resize = {"path": "photos"}, [{"op": "resize", "size": [8, 8]}]
    lenient = {"source": source, "ops": resize, "on_error": "skip", "batch_size": 4}
    result = run("check", write_config(tmp_path, {"a": lenient}), "--all")
    assert result.returncode == 0 and re.search("(?s)all 30 samples, 2 bad.*cat/004.jpg.*dog/029.jpg", result.stdout)
    streams = {"a": {"source": source, "batch_size": 1}, "b": cast("Faulty", fault="leave", at=[17, 90])}
    result = run("check", write_config(tmp_path, streams), "--all")
    words = r"(?s)004.jpg.*029.jpg.*'image' differs.*all 103 samples, 2 bad.*id 17.*id 90.*5 problems"
    assert result.returncode == 2 and re.search(words, result.stdout), result.stdout


def test_serve_warns_of_a_clock_a_counter_and_a_generator_of_its_own(serve):
    served = serve({name: cast(name) for name in ("Numbers", "Reseeding", "Clocked", "Counting", "Owning")})
    eventually(lambda: served.log.count("reseed(seed)") == 3)
    assert sorted(re.findall(r"stream (\w+) is not reproducible", served.log)) == ["Clocked", "Counting", "Owning"]


def test_a_trainers_own_service_warns_beside_its_first_batch(capfd):
    with batchwell.serve({"streams": {"s": cast("Counting")}}, workers=1) as service, Loader(service.url) as loader:
        assert loader[0] and eventually(lambda: "not reproducible" in capfd.readouterr().err)


def test_check_inline_makes_one_sample(tmp_path):
    config = write_config(tmp_path, {"s": cast("Faulty", fault="complain", at=[90])})
    assert run("check", config, "--inline", "--id", 89).returncode == 0
    assert re.search("(?s)in complain.*sample id 90", run("check", config, "--inline", "--id", 90).stderr)
