"""The models that tests take from the Hugging Face hub. Running this file downloads them."""

from pathlib import Path

CACHE = Path(__file__).parents[2] / ".venv" / "hub"
OFFLINE = {"HF_HUB_CACHE": str(CACHE), "HF_HUB_OFFLINE": "1"}

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
CHAT, SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
WHISPER = "openai/whisper-tiny"

# Files are asked for by name, as transformers does, since a mirror of the hub may not list a repository.
_BPE, _MODEL = ["merges.txt", "vocab.json"], ["generation_config.json", "model.safetensors"]
FILES = {
    GPT2: _BPE,
    BERT: ["vocab.txt"],
    T5: ["spiece.model"],
    CHAT: [*_BPE, "special_tokens_map.json"],
    SMALL_MODEL: [*_BPE, *_MODEL],
    WHISPER: [
        *_BPE,
        *_MODEL,
        "added_tokens.json",
        "normalizer.json",
        "preprocessor_config.json",
        "special_tokens_map.json",
    ],
}


def folder_of(name):
    repository = CACHE / f"models--{name.replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs" / "main").read_text()


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for name, files in FILES.items():
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", *files):
            hf_hub_download(name, file, cache_dir=CACHE)
