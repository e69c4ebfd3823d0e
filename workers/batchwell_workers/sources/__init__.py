"""The sources by `type`. A new one is a file and a line here; each is imported only when it is used."""

import importlib
from typing import Any

from batchwell_workers.context import Context
from batchwell_workers.params import choose, parse
from batchwell_workers.sources.base import Source

SOURCES = {
    "images": "ImagesSource",
    "arrays": "ArraysSource",
    "dataset": "DatasetSource",
    "function": "FunctionSource",
}


def make_source(table: dict[str, Any], context: Context, where: str) -> Source[Any]:
    name = choose(table, "type", SOURCES, where)
    kind: type[Source[Any]] = getattr(importlib.import_module(f"{__name__}.{table['type']}"), name)
    return kind(parse(table, kind.Params, where, also=["type"]), context)
