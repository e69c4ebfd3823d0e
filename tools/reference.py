"""Write docs/reference.md and config/batchwell.schema.json, from the keys' declarations and their meanings.

The meanings are in service/batchwell_service/config/keys.toml. With --check, it only says which file is out of date.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import msgspec

from batchwell_service.config.schema import MEANINGS, Schema, config_schema, declared_tables, schema_text
from batchwell_workers.storage.listing import Located

ROOT = Path(__file__).parents[1]
PATH_KEYS = [field.name for field in msgspec.structs.fields(Located)]
# By JSON's name for a type: ours for one value, and for several.
WORDS = {
    "integer": ("integer", "integers"),
    "number": ("number", "numbers"),
    "string": ("string", "strings"),
    "boolean": ("boolean", "booleans"),
    "object": ("table", "tables"),
    "array": ("list", "lists"),
}
INTRODUCTION = """\
# Reference

<!-- tools/reference.py writes this page from service/batchwell_service/config/keys.toml. Edit that file. -->

Every key of a [config](config.md), with its type, default and meaning. [An editor](config.md#in-an-editor) can show the
same as you type.

- [Server](#server), and [stream](#stream) with its [`pack`](#pack), [`buckets`](#buckets) and [`changes`](#changes)
- [Sources](#sources): {sources}
- [Ops](#ops): {ops}
- [Graph](#graph) and [node](#node)

A size is a number of bytes, or a string such as `"512MiB"` or `"1.5GB"`. A duration is a number of seconds, or a string
such as `"500ms"` or `"5m"`. A path starts from the config's folder. Any key may be left out unless it is *required*.
"""


def type_of(schema: Schema, plural: bool = False) -> str:
    """Return a key's type in words."""
    if "anyOf" in schema:
        options = [type_of(option, plural) for option in schema["anyOf"] if option]
        has_phrases = any(" of " in option or " or " in option for option in options)
        return ("; or " if has_phrases else " or ").join(options)
    if "enum" in schema:
        *others, last = (f"`{json.dumps(value)}`" for value in schema["enum"])
        return f"{', '.join(others)} or {last}" if others else last
    if "$ref" in schema:
        return ("op", "ops")[plural] if schema["$ref"].endswith("op") else WORDS["object"][plural]
    word = schema.get("format") or WORDS[schema["type"]][plural]
    if plural:
        return word
    items = schema.get("items")
    if isinstance(items, list) or (items and schema.get("minItems") == schema.get("maxItems") == 2):
        return f"two {type_of(items[0] if isinstance(items, list) else items, True)}"
    if inner := items or schema.get("additionalProperties"):
        return f"{word} of {type_of(inner, True)}"
    return word + bounds_of(schema)


def bounds_of(schema: Schema) -> str:
    """Return a number's range. A ceiling that only guards against overflow is left to the schema."""
    low, high = schema.get("minimum"), schema.get("maximum", 2**31)
    if "exclusiveMinimum" in schema:
        return f" > {schema['exclusiveMinimum']}"
    if low is None or low < 0:
        return ""
    return f" {low:,} to {high:,.0f}" if high < 2**31 else f" ≥ {low:,}"


def default_of(schema: Schema) -> str:
    shown = json.dumps(schema.get("default", ""))
    return "" if shown == '""' else "`" + re.sub(r"(\.\d{3})\d+", r"\1", shown) + "`"


def key_table(table: Schema, keys: list[str]) -> str:
    rows = ["| key | type | default | means |", "|---|---|---|---|"]
    for key in sorted(keys, key=lambda key: (key not in table["required"], key in ("field", "p"))):
        schema = table["properties"][key]
        default = "*required*" if key in table["required"] else default_of(schema)
        rows.append(f"| `{key}` | {type_of(schema)} | {default} | {schema['description']} |")
    return "\n".join(rows) + "\n"


def section(heading: str, name: str, table: Schema, note: str = "") -> str:
    family, _, member = name.partition(".")
    page = (MEANINGS[family][member] if member else MEANINGS[name])["_page"]
    title = (ROOT / "docs" / page.partition("#")[0]).read_text().partition("\n")[0].removeprefix("# ")
    keys = [key for key, schema in table["properties"].items() if schema]
    if family == "source" and "path" in keys:
        keys, note = [key for key in keys if key not in PATH_KEYS], " It also takes the [keys of a path](#sources)."
    return f"{heading}\n\n{table['description']}{note} See [{title}]({page}).\n\n{key_table(table, keys)}"


def reference_text() -> str:
    tables, definitions = declared_tables(), config_schema()["definitions"]
    sources = definitions["source"]["properties"]["type"]["enum"]
    ops = sorted(definitions["op"]["properties"]["op"]["enum"])
    for_sample, for_batch = (definitions[name]["properties"]["op"]["enum"] for name in ("sample_op", "batch_op"))

    def links(names: list[str]) -> str:
        return ", ".join(f"[`{name}`](#{name})" for name in names)

    def place_of(op: str) -> str:
        return f" It may {'also' if op in for_sample else 'only'} be in `batch_ops`." if op in for_batch else ""

    parts = [
        INTRODUCTION.format(sources=links(sources), ops=links(ops)),
        section("## Server", "server", tables["server"]),
        section("## Stream", "stream", tables["stream"]),
        *(section(f"### {name}", name, tables[name]) for name in ("pack", "buckets", "changes")),
        '## Sources\n\nA source is a table such as `{ type = "images", path = "photos" }`. Each type that reads files '
        "has these [keys of a path](sources.md#paths).\n\n" + key_table(tables["source.arrays"], PATH_KEYS),
        *(section(f"### {name}", f"source.{name}", tables[f"source.{name}"]) for name in sources),
        section("#### phases", "phases", tables["phases"]),
        '## Ops\n\nAn op is a table such as `{ op = "resize", size = 256 }`.\n',
        *(section(f"### {name}", f"op.{name}", tables[f"op.{name}"], place_of(name)) for name in ops),
        section("## Graph", "graph", tables["graph"]),
        section("### Node", "node", tables["node"]),
    ]
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for name, text in (("docs/reference.md", reference_text()), ("config/batchwell.schema.json", schema_text())):
        if not check:
            (ROOT / name).write_text(text, "utf-8")
        elif (ROOT / name).read_text("utf-8") != text:
            sys.exit(f"{name} is out of date. Run `make reference`.")


if __name__ == "__main__":
    main()
