"""One epoch of packed text from the loader that argv names. Each gives int64 rows of GPT-2's tokens, on 2 workers."""

import json
import sys
import time
from pathlib import Path

import numpy as np

LENGTH, BATCH, WORKERS, END = 2048, 8, 2, 50256


def with_batchwell(corpus, tokenizer, scratch):
    import batchwell

    stream = {
        "source": {"path": corpus},
        "ops": [{"op": "tokenize", "tokenizer": tokenizer}],
        "pack": {"length": LENGTH},
    }
    with (
        batchwell.serve({"streams": {"default": stream}}, workers=WORKERS) as service,
        batchwell.Loader(service.url, batch_size=BATCH, transport="http") as loader,
    ):
        yield from (batch["input_ids"] for batch in loader)


def with_zephon(corpus, tokenizer, scratch):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    datasets = [Dataset.from_path("text", corpus)]
    source = StaticMixtureWorkSource(datasets, {"text": 1.0}, chunk_size=1024, exhausted_policy="redistribute")
    rows = Pipeline(source).tokenize(
        tokenizer_id=tokenizer, field="text", special_tokens="eos", add_attention_mask=False, parallelism=WORKERS
    )
    for batch in rows.pack_flat(LENGTH, algorithm="wrap").batch(BATCH):
        yield batch.to_training(dtype=np.int64)["input_ids"]


class Documents:
    """Random access to JSON Lines, which Grain has no source for."""

    def __init__(self, corpus, tokenizer):
        self.places, self.path, self.tokenizer = [], f"{tokenizer}/tokenizer.json", None
        for path in sorted(map(str, Path(corpus).glob("*.jsonl"))):
            with open(path, "rb") as file:
                self.places += [(path, start) for start in np.cumsum([0, *map(len, file)])[:-1].tolist()]

    def __len__(self):
        return len(self.places)

    def __getitem__(self, id):
        import tokenizers

        self.tokenizer = self.tokenizer or tokenizers.Tokenizer.from_file(self.path)
        with open(self.places[id][0], "rb") as file:
            file.seek(self.places[id][1])
            (encoding,) = self.tokenizer.encode_batch_fast([json.loads(file.readline())["text"]])
        return {"input_ids": np.array([*encoding.ids, END])}


def with_grain(corpus, tokenizer, scratch):
    import os

    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    documents = grain.MapDataset.source(Documents(corpus, tokenizer)).shuffle(0)
    documents = documents.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"input_ids": LENGTH})
    for batch in rows.batch(BATCH).mp_prefetch(grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=2)):
        yield batch["input_ids"]


def with_datasets(corpus, tokenizer, scratch):
    import datasets
    import torch
    import transformers
    import trl

    encode = transformers.AutoTokenizer.from_pretrained(tokenizer)
    documents = datasets.Dataset.from_json(f"{corpus}/*.jsonl", cache_dir=scratch).map(
        lambda part: {"input_ids": [[*ids, END] for ids in encode(part["text"])["input_ids"]]},
        batched=True,
        remove_columns=["text"],
        num_proc=WORKERS,
    )
    rows = trl.pack_dataset(documents, LENGTH, "wrapped").with_format("numpy")

    def collate(samples):
        return np.stack([np.pad(each["input_ids"], (0, LENGTH - len(each["input_ids"]))) for each in samples])

    yield from torch.utils.data.DataLoader(rows, BATCH, shuffle=True, num_workers=WORKERS, collate_fn=collate)


if __name__ == "__main__":
    times, documents, tokens = [], 0, 0
    for rows in globals()[f"with_{sys.argv[1]}"](*sys.argv[2:]):
        assert rows.dtype == np.int64 and rows.shape[1] == LENGTH
        times.append(time.time())
        documents, tokens = documents + int(np.count_nonzero(rows == END)), tokens + rows.size
    print(json.dumps({"first": times[0], "last": times[-1], "documents": documents, "tokens": tokens}))
