"""Packed rows in real models, and TRL's trainers on a Loader."""

import json
import re
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import batchwell
from batchwell import ConfigError, Loader
from integration.hub import SMALL_MODEL, folder_of
from support.documents import write_lines
from support.service import Served

ROOT = Path(__file__).parents[2]
DATA = ROOT / "examples" / "data"
TOKENIZER = transformers.AutoTokenizer.from_pretrained(DATA / "tokenizer")
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "learning_rate": 1e-3,
    "gradient_checkpointing": False,
}

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("service"), ROOT / "config" / "text.toml", workers=1)
    yield served.url
    served.close()


def tiny_model(**options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=384, initializer_range=0.3, **sizes, **options)
    )


def loss_alone(model, samples):
    """The loss of samples that are run one by one, weighted by their tokens."""
    counts = [sum(label != -100 for label in labels[1:]) for _, labels in samples]
    losses = [model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() for ids, labels in samples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_packed_rows_loss_is_that_of_its_documents_alone(serve, tmp_path, attention):
    texts = [
        "The quick brown fox jumps over the lazy dog.",
        "import os\nprint(os.sep)",
        "One, two, three.",
        "Good night",
    ]
    write_lines(tmp_path / "a.jsonl", ({"text": text} for text in texts))
    ops = [{"op": "tokenize", "tokenizer": str(folder_of(SMALL_MODEL))}]
    served = serve(
        {"s": {"source": {"path": "a.jsonl"}, "ops": ops, "pack": {"length": 24, "method": "fit"}}}, workers=1
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder_of(SMALL_MODEL), attn_implementation=attention
    ).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(SMALL_MODEL))
    expected = loss_alone(model, [[[*tokenizer(text).input_ids, tokenizer.eos_token_id]] * 2 for text in texts])
    with Loader(served.url, output="torch") as loader, torch.no_grad():
        (batch,) = loader
        assert len(batch["input_ids"]) == 2
        assert model(**batch, use_cache=False).loss.item() == pytest.approx(expected, 1e-5)
        assert model(**batchwell.flatten_packed(batch), use_cache=False).loss.item() == pytest.approx(expected, 1e-5)
        assert model(**batch, use_cache=True).loss.item() != pytest.approx(expected, 1e-2)
        trainer = batchwell.transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True))
        assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(expected, 1e-5)


def test_trainer_flattens_for_flash_attention(url, tmp_path):
    """FlashAttention needs a GPU, so a stand-in under its name attends within the lengths that it is given."""

    def by_lengths(module, query, key, value, mask, cu_seq_lens_q, max_length_q, **others):
        lengths = cu_seq_lens_q.diff().tolist()
        assert len(query) == 1 and max_length_q == max(lengths) and cu_seq_lens_q.dtype == torch.int32
        parts = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
        outputs = [torch.nn.functional.scaled_dot_product_attention(*part, is_causal=True) for part in parts]
        return torch.cat(outputs, 2).transpose(1, 2), None

    transformers.AttentionInterface.register("flash_stand_in", by_lengths)
    losses, model = [], tiny_model()
    for attention in ("sdpa", "flash_stand_in"):
        model.config._attn_implementation = attention
        with Loader(url, "chats") as loader:
            trainer = batchwell.transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True))
            losses.append(trainer.evaluate(loader)["eval_loss"])
    assert losses[1] == pytest.approx(losses[0], 1e-5)


def make_trainer(kind, loader, folder, **settings):
    settings = SETTINGS | {"num_train_epochs": 2, "save_steps": 3, "gradient_accumulation_steps": 2, **settings}
    common = {"train_dataset": loader, "processing_class": TOKENIZER}
    if kind == "sft":
        return batchwell.trl.SFTTrainer(tiny_model(), trl.SFTConfig(folder, **settings), **common)
    return batchwell.trl.DPOTrainer(tiny_model(), tiny_model(), trl.DPOConfig(folder, **settings), **common)


@pytest.mark.parametrize(("kind", "stream"), [("sft", "stories"), ("sft", "chats"), ("dpo", "pairs")])
def test_trl_resumes_exactly(url, tmp_path, kind, stream):
    weights, seen = [], []
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        seen.append([])
        with Loader(url, stream, batch_size=3, transform=lambda batch: seen[-1].append(repr(batch)) or batch) as loader:
            trainer = make_trainer(kind, loader, tmp_path)
            trainer.train(checkpoint)
        weights.append(trainer.model.state_dict())
    assert seen[1] == seen[0][6:] and not torch.equal(weights[0]["lm_head.weight"], tiny_model().lm_head.weight)
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])


def test_sft_on_packed_and_on_ragged_rows_has_the_loss_of_each_conversation_alone(serve, tmp_path):
    stream = {
        "source": {"path": str(DATA / "chats.jsonl")},
        "ops": [{"op": "chat", "tokenizer": str(DATA / "tokenizer")}],
    }
    url = serve({"ragged": stream, "packed": stream | {"pack": {"length": 128, "method": "fit"}}}, workers=1).url
    with Loader(url, "ragged", batch_size=80) as ragged, Loader(url, "packed", batch_size=80) as packed:
        rows = zip(ragged[0]["input_ids"], ragged[0]["labels"], strict=True)
        expected = loss_alone(tiny_model(), [(ids.tolist(), labels.tolist()) for ids, labels in rows])
        for loader in (ragged, packed):
            assert make_trainer("sft", loader, tmp_path).evaluate(loader)["eval_loss"] == pytest.approx(expected, 1e-4)
        with pytest.raises(ConfigError, match="packing is set.*set `pack` on the stream"):
            make_trainer("sft", ragged, tmp_path, packing=True)


def test_dpo_gets_the_batches_that_trl_makes_of_the_same_pairs(url, tmp_path):
    pairs = list(map(json.loads, (DATA / "pairs.jsonl").read_text().splitlines()))
    rows = [{"prompt": pair["chosen"][:-1], **{name: pair[name][-1:] for name in pair}} for pair in pairs]
    theirs = make_trainer("dpo", datasets.Dataset.from_list(rows), tmp_path)
    expected = theirs.data_collator([theirs.train_dataset[at] for at in range(24)])
    with Loader(url, "pairs", batch_size=24, shuffle=False) as loader:
        (batch,) = make_trainer("dpo", loader, tmp_path).get_train_dataloader()
    assert batch.keys() == expected.keys() and all(torch.equal(batch[name], expected[name]) for name in batch)


def test_the_examples_learn(url, tmp_path):
    def output(*words):
        return subprocess.run([sys.executable, *words], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout

    losses = list(map(float, re.findall(r"loss ([\d.]+)", output("examples/pretrain.py", url))))
    assert losses[-1] < losses[0] / 2
    losses = list(map(float, re.findall(r"'loss': '?([\d.]+)", output("examples/finetune.py", url, tmp_path))))
    assert losses[2] < losses[0] / 2 and len(losses) > 4
