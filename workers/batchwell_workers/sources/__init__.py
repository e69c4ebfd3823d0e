"""The registry of source types, by their `type` key.

To add a type, add a module and an entry in `SOURCES`. Each module is imported only when its type is used.
"""

import importlib
import os
from typing import Any

from batchwell_workers.protocol.params import choose, parse
from batchwell_workers.sources.base import Source
from batchwell_workers.storage import layout, vision_layouts
from batchwell_workers.storage.folders import is_url
from batchwell_workers.usercode.context import Context

SOURCES = {
    "images": "ImagesSource",
    "arrays": "ArraysSource",
    "hdf5": "Hdf5Source",
    "table": "TableSource",
    "tar": "TarSource",
    "tokens": "TokensSource",
    "megatron": "MegatronSource",
    "text": "TextSource",
    "audio": "AudioSource",
    "frames": "FramesSource",
    "dataset": "DatasetSource",
    "function": "FunctionSource",
}
_OTHER_TYPES = {"mix": "", "generator": ""}  # these are not sources, but a mistyped `type` may suggest them


def with_type(table: dict[str, Any], context: Context) -> dict[str, Any]:
    """Return a source's config table. If it has no `type`, infer one from its path."""
    table = table if "type" in table else _with_inferred_type(table, context)
    # Without a length, a token file's samples can only be the documents that its index lists.
    if table.get("type") == "tokens" and table.keys().isdisjoint({"length", "stride"}):
        return {**table, "type": "megatron"}
    return table


def _with_inferred_type(table: dict[str, Any], context: Context) -> dict[str, Any]:
    path, options = table.get("path"), table.get("options", {})
    path = path[0] if isinstance(path, list) and path else path
    if not isinstance(path, str) or not isinstance(options, dict):
        return table
    if not is_url(path):
        located = str(context.locate(path))
        if located.endswith(".idx") or (os.path.isfile(f"{located}.idx") and not os.path.exists(located)):
            return {**table, "type": "tokens"}
        path = located if layout.split_pattern(located)[1] else str(context.path(path))
    folder, names = layout.first_names(path, options)
    if folder and not layout.commonest_type(names) and vision_layouts.recognise(folder):
        return {**table, "type": "images"}  # the first files listed were all annotations
    return {**table, "type": layout.infer_type(path, names)}


def source_class(name: str) -> type[Source[Any]]:
    kind: type[Source[Any]] = getattr(importlib.import_module(f"{__name__}.{name}"), SOURCES[name])
    return kind


def make_source(table: dict[str, Any], context: Context, where: str) -> Source[Any]:
    choose(table, "type", SOURCES | _OTHER_TYPES, where)
    kind = source_class(table["type"])
    return kind(parse(table, kind.Params, where, also=["type"]), context)
