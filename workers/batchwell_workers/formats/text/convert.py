"""A program that prints a model folder's tokenizer, as transformers loads it, in a form that needs only `tokenizers`.

transformers does not always use a `tokenizer.json` as it is saved, and some folders have none. It runs in a process of
its own because its Auto classes import torch, which would take seconds and stay in a worker's memory.
"""

import json
import sys
from typing import Any


def convert(folder: str) -> dict[str, Any]:
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not built on the `tokenizers` library")
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens) | set(tokenizer.get_added_vocab()):
        raise ValueError("the folder has no vocabulary, so every word would be unknown")
    templates = tokenizer.chat_template or {}
    return {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": {name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        "templates": templates if isinstance(templates, dict) else {"default": templates},
        "splits_special_tokens": bool(tokenizer.split_special_tokens),
    }


if __name__ == "__main__":
    try:
        json.dump(convert(sys.argv[1]), sys.stdout)
    except Exception as error:
        sys.exit(f"\n{type(error).__name__}: {' '.join(str(error).split())}")
