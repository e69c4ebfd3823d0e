"""The models that tests take from the Hugging Face hub. Running this file downloads them."""

import contextlib
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".venv" / "hub"
OFFLINE = {"HF_HUB_CACHE": str(CACHE), "HF_HUB_OFFLINE": "1"}

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
CHAT, SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
WHISPER = "openai/whisper-tiny"
WITH_WEIGHTS = [SMALL_MODEL, WHISPER]
OPTIONAL_FILES = [
    *(f"{stem}.json" for stem in ("added_tokens", "config", "normalizer", "special_tokens_map", "vocab")),
    *(f"{stem}_config.json" for stem in ("generation", "preprocessor", "tokenizer")),
    *("chat_template.jinja", "merges.txt", "spiece.model", "vocab.txt"),
]


def folder_of(name):
    repository = CACHE / f"models--{name.replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs" / "main").read_text()


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # Files are asked for by name, as transformers does, since a mirror of the hub may not list a repository.
    for name in (GPT2, BERT, T5, CHAT, *WITH_WEIGHTS):
        hf_hub_download(name, "tokenizer.json", cache_dir=CACHE)
        if name in WITH_WEIGHTS:
            hf_hub_download(name, "model.safetensors", cache_dir=CACHE)
        for file in OPTIONAL_FILES:
            with contextlib.suppress(RemoteEntryNotFoundError):
                hf_hub_download(name, file, cache_dir=CACHE)
