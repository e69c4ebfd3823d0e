"""The models that tests take from the Hugging Face hub. Running this file downloads them."""

from pathlib import Path

CACHE = Path(__file__).parents[2] / ".venv" / "hub"
OFFLINE = {"HF_HUB_CACHE": str(CACHE), "HF_HUB_OFFLINE": "1"}

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
CHAT, SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
WHISPER = "openai/whisper-tiny"
WITH_WEIGHTS = [SMALL_MODEL, WHISPER]


def folder_of(name):
    repository = CACHE / f"models--{name.replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs" / "main").read_text()


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for name in (GPT2, BERT, T5, CHAT, *WITH_WEIGHTS):
        patterns = ["*.json", "*.txt", "*.model", "*.jinja", *(["model.safetensors"] if name in WITH_WEIGHTS else [])]
        snapshot_download(name, cache_dir=CACHE, allow_patterns=patterns, ignore_patterns="*/*")
