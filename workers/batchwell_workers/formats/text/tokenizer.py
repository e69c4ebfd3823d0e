"""Finds a tokenizer by its path or its name on the Hugging Face hub, and reduces it to what workers need."""

import fnmatch
import importlib.util
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from batchwell.errors import ConfigError
from batchwell_workers.runtime import extras, status
from batchwell_workers.storage import placeholders, results
from batchwell_workers.storage.folders import Item, local_item
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.text import decode_text
from batchwell_workers.usercode.context import Context

MAX_FILE = 512 << 20

_FILES = [
    "tokenizer*.json",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class SavedTokenizer(msgspec.Struct):
    backend: str  # the JSON that `tokenizers` loads
    special_tokens: dict[str, str] = {}  # by role, such as "eos_token"
    templates: dict[str, str] = {}  # the chat templates, by name
    splits_special_tokens: bool = False  # whether a special token that occurs in a text is read as plain text
    digest: str = ""  # of the parts of the backend that decide the ids

    def load(self) -> Any:
        """Return the `tokenizers.Tokenizer`, without truncation or padding."""
        parse = extras.need("tokenizers", "text", "a tokenizer").Tokenizer.from_str
        # Parsing fragments the heap, which slows encoding by about a sixth. glibc gives another thread its own heap.
        with ThreadPoolExecutor(1) as thread:
            tokenizer = thread.submit(parse, self.backend).result()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):  # it draws random numbers that cannot be seeded
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = self.splits_special_tokens
        return tokenizer


def library_versions() -> list[str]:
    """Return the versions of the libraries that turn text into ids. Stored ids are reused only under the same ones."""
    from importlib import metadata

    for module in ("tokenizers", "transformers"):
        if not importlib.util.find_spec(module):
            extras.need(module, "text", "a tokenizer")
    return [metadata.version("tokenizers"), metadata.version("transformers")]


def find(name: str, revision: str | None, context: Context, index: IndexBuilder | None) -> SavedTokenizer:
    """Return the tokenizer that a config names. With an index, the result is kept in the cache folder."""
    versions, path = library_versions(), _locate(name, revision, context)
    # A tokenizer.json is used exactly as it is, but its end token and chat template are in the files beside it.
    has_config = path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file()
    file, folder = (None, path) if path.is_dir() else (path, path.parent if has_config else None)
    items = _files_in(folder) if folder else [local_item(path)]
    if not items:
        raise ConfigError(f"{path} holds no tokenizer. Give a model's folder, a tokenizer.json, or a name on the hub.")
    stored = index and results.Single(index, ("tokenizer", versions, bool(file), SourceFile.of(items, 1).key))
    if stored and (found := stored.load()):
        return msgspec.msgpack.decode(found[1], type=SavedTokenizer)
    for item in items:
        _check(item)
    with status.running(f"loading the tokenizer {name}"):
        saved = _converted(folder, name) if folder else SavedTokenizer("")
        try:
            saved.backend = decode_text(file.read_bytes()) if file else saved.backend
            saved.digest = _digest(saved.load())
        except Exception as error:  # `tokenizers` raises the base class
            raise ConfigError(
                f"{path} is not a tokenizer.json ({error!s:.200}). Give that file, its folder, or a name on the hub."
            ) from None
    if stored:
        stored.save(lambda out: msgspec.msgpack.encode(saved))
    return saved


def _locate(name: str, revision: str | None, context: Context) -> Path:
    if context.locate(name.replace("\0", "")).exists() or name.endswith(".json") or not _HUB_NAME.fullmatch(name):
        if revision:
            raise ConfigError(f"revision is for a name on the hub, and {name!r} is a path. Leave it out.")
        return context.path(name)
    hub, utils = (extras.need(f"huggingface_hub{part}", "text", "a tokenizer on the hub") for part in ("", ".utils"))
    try:
        with status.running(f"downloading the tokenizer {name}"), utils.disable_progress_bars():
            return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_FILES))
    except Exception as error:  # each HTTP library under the hub's client has its own errors
        raise ConfigError(
            f"the tokenizer {name!r} is no file or folder in {context.locate('')}, and cannot be fetched from the "
            f"Hugging Face hub: {' '.join(str(error).split()):.400} Check the name, or set HF_TOKEN for a gated model."
        ) from None


def _files_in(folder: Path) -> list[Item]:
    paths = sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
    named = (path for path in paths if any(fnmatch.fnmatch(str(path.relative_to(folder)), each) for each in _FILES))
    return [local_item(path) for path in named if not path.is_dir()]


def _check(item: Item) -> None:
    if item.stamp.size > MAX_FILE:
        raise ConfigError(f"{item} has {item.stamp.size} bytes; the limit for a tokenizer's file is {MAX_FILE}.")
    if item.name.startswith("tokenizer") and (description := placeholders.describe(item.head(placeholders.HEAD_SIZE))):
        raise ConfigError(f"{item} {description}.")


def _converted(folder: Path, name: str) -> SavedTokenizer:
    command = [sys.executable, "-P", "-m", f"{__package__}.convert", str(folder.absolute())]
    ended = subprocess.run(command, capture_output=True, check=False)
    if ended.returncode:
        reason = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(f"transformers cannot load the tokenizer {name!r}: {reason:.600}")
    return msgspec.json.decode(ended.stdout, type=SavedTokenizer)


def _digest(tokenizer: Any) -> str:
    """Hash what decides a text's ids, so that another way of saving the same tokenizer gives the same digest."""
    parts = json.loads(tokenizer.to_str())
    added = [
        token | {"normalized": bool(parts["normalizer"]) and token["normalized"]} for token in parts["added_tokens"]
    ]
    around_text = tokenizer.encode("").ids, tokenizer.encode("a").special_tokens_mask
    deciding = [parts["normalizer"], parts["pre_tokenizer"], added, around_text, tokenizer.encode_special_tokens]
    model = {key: value for key, value in parts["model"].items() if value}
    return blake2b(
        json.dumps([_without_defaults(deciding), model], sort_keys=True).encode(), digest_size=16
    ).hexdigest()


def _without_defaults(node: Any) -> Any:
    """Leave out the options that are off, since a newer library may add some."""
    if isinstance(node, dict):
        return {key: _without_defaults(value) for key, value in node.items() if value and key != "trim_offsets"}
    return list(map(_without_defaults, node)) if isinstance(node, list | tuple) else node
