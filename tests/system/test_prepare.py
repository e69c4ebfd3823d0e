"""The measuring pass in real workers, `batchwell prepare` and `batchwell cache`."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import batchwell
from batchwell import ConfigError, Loader
from support.documents import random_documents, unpack, write_lines
from support.service import COMMAND, Served, eventually, frames, free_port, is_listening, run, write_config

DATA = Path(__file__).parents[2] / "examples" / "data"
DOCUMENTS = random_documents(1000, 60)
CODE = """
import os, pathlib, signal, time

def note(sample):
    number = int(sample["n"])
    with open("calls", "a") as file:
        print(number, os.getpid(), file=file)
    if number == 500 and (trouble := os.environ.get("TROUBLE")):
        os.kill(os.getpid(), signal.SIGSEGV) if trouble == "crash" else time.sleep(600)
    while number % 64 == 63 and len({line.split()[1] for line in open("calls")}) < int(os.environ.get("AWAITED", 1)):
        time.sleep(0.01)
    return sample
"""
STREAMS = {
    "s": {
        "source": {"path": "a.jsonl"},
        "ops": [{"op": "call", "call": "noting.py:note", "deterministic": True}],
        "pack": {"length": 128},
        "batch_size": 6,
    }
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "noting.py").write_text(CODE)
    write_lines(tmp_path / "a.jsonl", ({"n": n, "input_ids": ids} for n, ids in enumerate(DOCUMENTS)))


def calls(tmp_path):
    path = tmp_path / "calls"
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


def epoch(tmp_path, cache, **options):
    env = {"BATCHWELL_CACHE_DIR": str(tmp_path / cache), **options.pop("env", {})}
    with closing(Served(tmp_path, STREAMS, env=env, **options)) as served:
        return [frame.bytes for frame in frames(served.get("/v1/streams/s/batches?epochs=1")) if frame.type == "batch"]


@pytest.mark.slow
def test_equal_bytes_for_any_workers_from_any_cache_and_after_a_kill(tmp_path):
    expected = epoch(tmp_path, "one", workers=1)
    (tmp_path / "calls").unlink()
    assert epoch(tmp_path, "four", workers=4, env={"AWAITED": "4"}) == expected and len(expected) > 30
    assert len(calls(tmp_path)) == 1000 and len({pid for _, pid in calls(tmp_path)}) == 4
    (tmp_path / "calls").unlink()
    assert epoch(tmp_path, "four") == expected and not calls(tmp_path)

    command = [*COMMAND, "prepare", write_config(tmp_path, STREAMS), "--workers", "1"]
    with subprocess.Popen(command, env=os.environ | {"TROUBLE": "hang"}, stderr=subprocess.DEVNULL) as prepare:
        eventually(lambda: len(calls(tmp_path)) > 500)
        prepare.kill()
    (tmp_path / "calls").unlink()
    assert epoch(tmp_path, "cache") == expected
    assert sorted(number for number, _ in calls(tmp_path)) == list(range(448, 1000))


def test_two_services_share_one_pass(tmp_path):
    command, env = [*COMMAND, "prepare", write_config(tmp_path, STREAMS, workers=1)], os.environ | {"AWAITED": "2"}
    both = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    one, other = (each.communicate()[0].splitlines()[:-1] for each in both)
    tokens = sum(map(len, DOCUMENTS))
    assert one == other and sorted(number for number, _ in calls(tmp_path)) == list(range(1000))
    assert one[1:] == [
        "  samples: 1,000 kept, 0 left out",
        f"  tokens: {tokens:,} in 1,000 documents",
        f"  rows: {-(-tokens // 128)} of 128 tokens",
        f"  padding: {-tokens % 128 / (tokens + -tokens % 128):.2%} ({-tokens % 128} tokens)",
        "  rows with no label: 0",
    ]


@pytest.mark.slow
def test_resuming_under_another_world_size_gives_every_token_once(serve):
    url, rows = serve(STREAMS).url, {}

    def read(loader, steps=None):
        for _, batch in zip(range(steps or len(loader)), loader, strict=False):
            for at, id in enumerate(loader.info.ids):
                if loader.info.valid[at]:
                    assert id not in rows
                    rows[id] = unpack({name: field[at:] for name, field in batch.items()}, [loader.info.documents[at]])
        return loader.state_dict()

    for rank in range(2):
        with Loader(url, rank=rank, world_size=2) as loader:
            state = read(loader, 5)
    for rank in range(3):
        with Loader(url, rank=rank, world_size=3, batch_size=5) as loader:
            loader.load_state_dict(state)
            read(loader)
    found = [[] for _ in DOCUMENTS]
    for id, (piece,) in (pair for number in sorted(rows) for pair in rows[number].items()):
        found[id] += piece
    assert found == DOCUMENTS


@pytest.mark.slow
@pytest.mark.parametrize(("trouble", "how"), [("crash", "was killed by SIGSEGV"), ("hang", "made no progress in 1 s")])
def test_a_crash_or_a_hang_stops_the_pass_even_with_skip(tmp_path, trouble, how):
    config = write_config(tmp_path, {"s": STREAMS["s"] | {"on_error": "skip"}}, sample_timeout=1, workers=2)
    done = run("prepare", config, env=os.environ | {"TROUBLE": trouble})
    assert done.returncode == 2 and f"stream 's', sample id 500: a worker {how}" in done.stderr
    assert "noting.py" in done.stderr and "Traceback" not in done.stderr


def test_the_service_answers_with_its_progress_and_stops_when_asked(tmp_path):
    config = write_config(tmp_path, STREAMS, workers=1, port=(port := free_port()))
    with subprocess.Popen([*COMMAND, "serve", config], env=os.environ | {"TROUBLE": "hang"}) as service:
        try:
            eventually(lambda: len(calls(tmp_path)) > 500 and is_listening(port))
            with pytest.raises(batchwell.Unavailable, match=r"It is measuring s: 4\d%, about \d+ s left"):
                len(Loader(f"http://127.0.0.1:{port}", timeout=0.3))
        finally:
            service.terminate()
    assert service.returncode == 0


def test_bad_lines_are_listed_with_their_file_and_line(serve, tmp_path):
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    lines[3:5] = ["", '{"n": 3, "input_ids": [1', json.dumps({"n": 4, "input_ids": [-1]})]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    listed = serve({"s": STREAMS["s"] | {"on_error": "skip"}}).json("/v1/streams/s/errors")
    assert [(bad["id"], bad["file"]) for bad in listed] == [(3, "a.jsonl"), (4, "a.jsonl")]
    assert "line 5" in listed[0]["message"] and "(a.jsonl, line 6)" in listed[1]["message"]


@pytest.mark.slow
def test_prune_spares_a_running_service_even_after_its_workers_have_died(serve, tmp_path):
    served = serve(STREAMS)
    expected = served.get("/v1/streams/s/batches/3")
    for worker in served.workers():
        worker.kill()
    assert "in use" in run("cache").stdout and "Removed 0B" in run("cache", "--prune").stdout
    assert served.get("/v1/streams/s/batches/3") == expected and served.get("/v1/streams/s/batches/30")
    served.close()
    assert "a.jsonl" in run("cache", "--prune", "--older-than", "30d").stdout
    assert "holds 0B" in run("cache", "--prune").stdout
    assert "give it a unit" in run("cache", "--older-than", "30").stderr


class Documents:
    def __init__(self, log, shift=0):
        self.log, self.shift = log, shift

    def __len__(self):
        return 200

    def __getitem__(self, id):
        with open(self.log, "a") as file:
            print(id, 0, file=file)
        return {"input_ids": [token + self.shift for token in DOCUMENTS[id]]}


@pytest.mark.slow
def test_local_keeps_its_results_only_with_a_version(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, None)  # so that the class is sent by value

    def tokens(shortest=30, shift=0, **options):
        (tmp_path / "calls").unlink(missing_ok=True)
        options = {"deterministic": True, "pack": {"length": 64}, "workers": 1, **options}
        dataset = Documents(tmp_path / "calls", shift)
        with batchwell.local(dataset, filter=lambda sample: len(sample["input_ids"]) >= shortest, **options) as loader:
            return sum(int(batch["input_ids"].sum()) for batch in loader), len(calls(tmp_path)) >= 200

    def total(shortest, shift=0):
        return sum(token + shift for ids in DOCUMENTS[:200] if len(ids) >= shortest for token in ids)

    with pytest.raises(ConfigError, match='deterministic="dataset"'):
        tokens(deterministic=False)
    assert tokens() == (total(30), True) and not list((tmp_path / "cache").glob("*/*/*"))
    assert [tokens(version=1), tokens(version=1)] == [(total(30), True), (total(30), False)]
    assert [tokens(10, version=1), tokens(shift=1, version=1)] == [(total(10), True), (total(30, 1), True)]


@pytest.mark.slow
def test_check_prints_a_decoded_row_with_its_loss_mask(tmp_path):
    ops = [{"op": "chat", "tokenizer": str(DATA / "tokenizer")}]
    stream = {"source": {"path": str(DATA / "chats.jsonl")}, "ops": ops, "pack": {"length": 64, "method": "fit"}}
    done = run("check", write_config(tmp_path, {"s": stream}))
    assert done.returncode == 0 and "?<|end|>\\n<|assistant|>[[It is " in done.stdout and ".<|end|>]]\\n" in done.stdout
