"""Packed text: `prepare` beside `tokenizers`, an epoch beside the peers, and 10 million documents."""

import itertools
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import batchwell
import data
import harness

CORPUS_SIZE, SHARDS, LENGTH = 100_000_000, 8, 2048
PEERS = {"Hugging Face Datasets, TRL": "datasets", "Grain": "grain", "Zephon": "zephon"}


def corpus(given):
    """JSON Lines made of the text files in a folder, repeated as often as needed."""

    def make(out):
        paths = sorted(path for path in given.text.rglob("*") if path.suffix in (".txt", ".md", ".rst"))
        texts = [text for path in paths if (text := path.read_text(errors="replace")).strip()]
        out.mkdir()
        lines = itertools.cycle([json.dumps({"text": text}) + "\n" for text in texts])
        for shard in range(SHARDS):
            with open(out / f"{shard}.jsonl", "w") as file:
                while file.tell() < CORPUS_SIZE / SHARDS:
                    file.write(next(lines))

    return data.made(given.data / f"text-{given.text.resolve().name}", make)


def gpt2():
    from huggingface_hub import snapshot_download

    return snapshot_download("openai-community/gpt2", allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")


def packed(given):
    ops = [{"op": "tokenize", "tokenizer": gpt2()}]
    return harness.one_stream({"path": str(corpus(given))}, ops=ops, pack={"length": LENGTH}, batch_size=8)


def empty_cache():
    shutil.rmtree(os.environ["BATCHWELL_CACHE_DIR"], ignore_errors=True)


def encode(folder, tokenizer):
    """Return the tokens and the seconds of batch encoding alone, with the texts in memory, on all cores."""
    import tokenizers

    texts = [json.loads(line)["text"] for path in folder.glob("*.jsonl") for line in path.read_text().splitlines()]
    encoder, started = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json"), time.perf_counter()
    tokens = sum(
        len(each) + 1 for at in range(0, len(texts), 1000) for each in encoder.encode_batch_fast(texts[at : at + 1000])
    )
    return tokens, time.perf_counter() - started


def prepare(given):
    config, tokenizer = given.data / "text.toml", gpt2()
    config.write_text(
        f'[streams.text]\nsource = {{ path = "{corpus(given)}" }}\n'
        f'ops = [{{ op = "tokenize", tokenizer = "{tokenizer}" }}]\npack = {{ length = {LENGTH} }}\n'
    )
    tokens, _ = harness.in_own_process(encode, corpus(given), tokenizer)

    def ours():
        empty_cache()
        command = [sys.executable, "-m", "batchwell_service", "prepare", config, "--workers", str(harness.WORKERS)]
        started = time.perf_counter()
        assert f"tokens: {tokens:,} in" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return tokens / (time.perf_counter() - started)

    contenders = {
        "batchwell prepare, from launch to exit": ours,
        "tokenizers, encoding alone": lambda: tokens / harness.in_own_process(encode, corpus(given), tokenizer)[1],
    }
    harness.compare(f"{tokens:,} tokens", contenders, given.rounds, "tokens/s")


def one_epoch(given, name):
    """Return the seconds from a cold launch to the first batch and to the last, and the tokens a second between."""
    empty_cache()
    folder, python = corpus(given), given.peers if name in ("zephon", "grain") else sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, Path(__file__).with_name("loaders") / "packed_text.py", name, folder, gpt2(), scratch]
        started = time.time()
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    found = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else sys.exit(done.stderr[-3000:])
    documents = sum(path.read_bytes().count(b"\n") for path in folder.glob("*.jsonl"))
    if not 0.95 * documents <= found["documents"] <= documents:  # some loaders drop an epoch's tail
        sys.exit(f"{name} gave {found['documents']} documents of {documents}")
    return found["first"] - started, found["last"] - started, found["tokens"] / (found["last"] - found["first"])


def epoch(given):
    results = {name: [] for name in ("batchwell", *PEERS)}
    for _ in range(given.rounds):
        first, whole, _ = one_epoch(given, "batchwell")  # serving its one epoch is too short to time
        results["batchwell"].append((first, whole, harness.our_rate(packed(given), given.seconds) * LENGTH))
        for name, script in PEERS.items():
            results[name].append(one_epoch(given, script))
    print(f"\n{'':30} first batch   whole epoch (range)   tokens/s (range)")
    for name, runs in results.items():
        first, whole, rate = zip(*runs, strict=True)
        print(
            f"  {name:28} {statistics.median(first):6.1f} s   {statistics.median(whole):6.1f} s ({min(whole):.1f} to "
            f"{max(whole):.1f})   {statistics.median(rate):,.0f} ({min(rate):,.0f} to {max(rate):,.0f})"
        )


def tokenized(root, kind, count):
    """Documents of 1 to 199 random tokens, as Megatron's pair or as Parquet files of a million documents."""

    def make(out):
        out.mkdir()
        lengths = np.random.default_rng(0).integers(1, 200, count, "<i4")
        for at in range(0, count, 1_000_000):
            edges = np.append(0, np.cumsum(lengths[at : at + 1_000_000]))
            tokens = np.random.default_rng(at).integers(0, 50257, edges[-1], "<u2")
            if kind == "Parquet":
                column = pa.ListArray.from_arrays(edges.astype("i4"), tokens.astype("i4"))
                pq.write_table(pa.table({"input_ids": column}), out / f"{at}.parquet", row_group_size=10_000)
            else:
                with open(out / "a.bin", "ab") as file:
                    tokens.tofile(file)
        if kind == "Megatron":
            head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
            pointers = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
            (out / "a.idx").write_bytes(head + lengths.tobytes() + pointers.tobytes() + np.arange(count + 1).tobytes())

    return data.made(root / f"{kind}-{count}", make)


def start(config):
    """Return the seconds to the first batch, and the largest worker's private MB after 200 batches and at its peak."""
    started = time.perf_counter()
    with harness.serve(config) as service, batchwell.Loader(service.url) as loader:
        loader[0]
        took = time.perf_counter() - started
        list(itertools.islice(loader, 200))
        workers = [each for each in psutil.Process().children(True) if "batchwell_workers" in " ".join(each.cmdline())]
        peaks = (Path(f"/proc/{each.pid}/status").read_text().partition("VmHWM:")[2].split()[0] for each in workers)
        return took, max(map(harness.anonymous, workers)) / 1e6, max(map(int, peaks)) / 1e3


def scale(given):
    print(f"\n{'':30} from launch to the first batch; private MB of the largest worker (peak resident MB)")
    for kind, count in itertools.product(("Megatron", "Parquet"), (1_000_000, 10_000_000)):
        source = {"path": str(tokenized(given.data, kind, count))}
        for method in ("concat", "fit"):
            empty_cache()
            config = harness.one_stream(source, pack={"length": LENGTH, "method": method}, batch_size=8)
            runs = [f"{when} {'{:.1f} s, {:.0f} ({:.0f})'.format(*start(config))}" for when in ("cold", "warm")]
            print(f"  {kind:8} {count:>10,} {method:7}", *runs, sep="   ", flush=True)


if __name__ == "__main__":
    parser = harness.arguments(__doc__)
    parser.add_argument("text", type=Path, help="any folder of real .txt, .md or .rst files")
    parser.add_argument("--peers", default=sys.executable, help="a Python with zephon, grain and transformers")
    harness.run_parts(parser, prepare, epoch, scale)
