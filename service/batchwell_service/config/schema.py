"""A JSON Schema of the config, with which editors complete and check it.

Types and defaults come from the Structs that the service checks a config with, and descriptions from keys.toml. The
schema checks each key alone, so it accepts some configs that the service refuses. It must never do the reverse.
"""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any

import msgspec

from batchwell._wire.address import MAX_POSITION, RANGES
from batchwell_service.config.settings import Server
from batchwell_workers.graphs.spec import GraphSpec, NodeSpec
from batchwell_workers.ops import OPS, op_class
from batchwell_workers.order.mix import MixParams
from batchwell_workers.order.phases import PhasedMixParams, PhaseParams
from batchwell_workers.pipeline.generator_stream import GeneratorParams
from batchwell_workers.protocol.changes import CHANGEABLE
from batchwell_workers.protocol.spec import BucketSpec, PackSpec, StreamSpec
from batchwell_workers.sources import SOURCES, source_class

Schema = dict[str, Any]

MEANINGS = tomllib.loads(resources.files(__package__).joinpath("keys.toml").read_text("utf-8"))
_TAGS = {"source": "type", "op": "op"}  # the key that says which source or op a table is
_ANYWHERE = ("one_of", "call")
_LINK = re.compile(r"\[([^\[\]]*)\]\([\w./#-]+\)")


def declared_tables() -> dict[str, Schema]:
    """Return the schema of each kind of table, under its name in keys.toml. Descriptions keep their links."""
    structs: dict[str, type[msgspec.Struct]] = {
        "server": Server,
        "stream": StreamSpec,
        "pack": PackSpec,
        "buckets": BucketSpec,
        "phases": PhaseParams,
        "graph": GraphSpec,
        "node": NodeSpec,
        **{f"source.{name}": source_class(name).Params for name in SOURCES},
        "source.generator": GeneratorParams,
        "source.mix": MixParams,
        **{f"op.{name}": op_class(place) for name, place in OPS.items()},
    }
    tables = {name: _table_of(struct) for name, struct in structs.items()}
    _add_inner_tables(tables)
    tables["changes"] = _changes(tables["stream"])
    return {name: _described(name, table) for name, table in tables.items()}


def config_schema() -> Schema:
    """Return the whole schema, in draft 7, which is the one that most editors read."""
    tables = {name: _without_links(table) for name, table in declared_tables().items()}
    sources, ops = _members("source", tables), _members("op", tables)
    kinds = {name: op_class(place) for name, place in OPS.items()}
    for_sample = {name: ops[name] for name, op in kinds.items() if not op.mixes_rows}
    for_batch = {name: ops[name] for name, op in kinds.items() if op.mixes_rows or op.batched or name in _ANYWHERE}
    definitions = tables | {
        "source": _choice("source", sources) | {"else": _inferred_source(sources)},
        "source_keys": _keys_by_tag("source", sources),
        "op": _choice("op", ops) | {"required": ["op"]},
        "sample_op": _choice("op", for_sample) | {"required": ["op"]},
        "batch_op": _choice("op", for_batch) | {"required": ["op"]},
        "op_keys": _keys_by_tag("op", ops),
    }
    definitions["source"]["description"] = tables["stream"]["properties"]["source"]["description"]
    # To complete a key of a table in a list, Taplo 0.10 steps into `items` twice. Checking a table ignores `items`.
    for name in ("op", "sample_op", "batch_op", "changes", "phases"):
        definitions[name]["items"] = _ref(name)
    top = {"server": _ref("server"), "streams": _named(_ref("stream")), "graphs": _named(_ref("graph"))}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "batchwell config",
        "type": "object",
        "properties": {key: {**value, "description": MEANINGS["config"][key]} for key, value in top.items()},
        "additionalProperties": False,
        "definitions": definitions,
    }


def schema_text() -> str:
    """Return the schema as JSON, with a line for each key."""
    return _format(config_schema(), 0) + "\n"


def _table_of(struct: type[msgspec.Struct]) -> Schema:
    fields = msgspec.structs.fields(struct)
    properties = {}
    for field in fields:
        # A Struct among the types is one of the inner tables, which are filled in later.
        properties[field.name] = _draft_7(msgspec.json.schema_components([field.type])[0][0])
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if not field.required and default is not None:
            properties[field.name]["default"] = msgspec.to_builtins(default)
    return _table(properties, [field.name for field in fields if field.required])


def _table(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _draft_7(schema: Schema) -> Schema:
    """Convert the schema of one type from the later draft that msgspec writes. TOML has no null, so that is dropped."""
    if "anyOf" in schema:
        options = [_draft_7(option) for option in schema["anyOf"] if option != {"type": "null"}]
        return options[0] if len(options) == 1 else {"anyOf": options}
    schema = {
        key: _draft_7(value) if key in ("items", "additionalProperties") and isinstance(value, dict) else value
        for key, value in schema.items()
    }
    if "prefixItems" in schema:
        schema["items"] = [_draft_7(item) for item in schema.pop("prefixItems")]
    return schema


def _add_inner_tables(tables: Mapping[str, Schema]) -> None:
    """Say what the keys hold that a Struct leaves open, since the service checks them at a later step."""
    keys = {name: table["properties"] for name, table in tables.items()}
    stream, ops = keys["stream"], {"type": "array", "items": _ref("sample_op")}
    presets = next(option for option in stream["ops"]["anyOf"] if "enum" in option)
    stream["ops"] = {"if": {"type": "string"}, "then": presets, "else": ops, "default": []} | _offered([ops, presets])
    stream |= {name: _ref(name) for name in ("source", "pack", "buckets")}
    stream["batch_ops"]["items"] = _ref("batch_op")
    stream["outputs"] |= _named(ops)
    stream["changes"]["items"] = _ref("changes")
    stream["batch_size"] |= dict(zip(("minimum", "maximum"), RANGES["batch_size"], strict=True))
    keys["server"]["queue"]["default"] = "auto"  # as `configure` sets it
    keys["graph"]["nodes"] = _named(_ref("node"))
    keys["node"]["ops"] = dict(ops)
    keys["op.one_of"]["ops"]["items"] = _ref("op")
    keys["source.images"]["metadata"] = {"anyOf": [{"type": "string"}, _ref("source.table")]}
    phased = _table_of(PhasedMixParams)
    keys["source.mix"]["phases"] = phased["properties"]["phases"] | {"items": _ref("phases")}
    mix = tables["source.mix"]
    mix |= {"oneOf": [{"required": mix["required"]}, {"required": phased["required"]}], "required": []}


def _changes(stream: Schema) -> Schema:
    position = {"type": "integer", "minimum": 0, "exclusiveMaximum": MAX_POSITION}
    keys = {key: {k: v for k, v in stream["properties"][key].items() if k != "default"} for key in CHANGEABLE}
    keys["weights"] = {"anyOf": [keys["weights"], {"enum": [False]}]}
    return _table({"epoch": position, "offset": position | {"default": 0}, **keys}, ["epoch"])


def _described(name: str, table: Schema) -> Schema:
    """Add the descriptions to a table, and to a source or an op the key that names it."""
    family, _, member = name.partition(".")
    own = MEANINGS[family].get(member, {}) if member else MEANINGS[name]
    meanings = MEANINGS.get(f"any_{family}", {}) | own
    if missing := [key for key in ("_about", *table["properties"]) if key not in meanings]:
        raise LookupError(f"keys.toml does not say what {', '.join(missing)} means in [{name}]. Add a line there.")
    tag: Schema = {_TAGS[family]: {}} if member else {}
    keys = {key: {"description": meanings[key], **schema} for key, schema in table["properties"].items()}
    return {"description": meanings["_about"], **table, "properties": tag | keys}


def _members(family: str, tables: Mapping[str, Schema]) -> dict[str, Schema]:
    return {name.partition(".")[2]: table for name, table in tables.items() if name.startswith(f"{family}.")}


def _variants(members: Mapping[str, Schema]) -> dict[str, dict[str, Schema]]:
    """Return each key's schema in each of the sources or ops that have it."""
    variants: dict[str, dict[str, Schema]] = {}
    for name, table in members.items():
        for key, schema in table["properties"].items():
            if schema:
                variants.setdefault(key, {})[name] = schema
    return variants


def _choice(family: str, members: Mapping[str, Schema]) -> Schema:
    """Return the schema of a source or an op, whose tag says which of `members` it is.

    The keys are checked under `then`. Taplo completes only from `properties`, so that lists the keys of all members.
    """
    tag = _TAGS[family]
    names = {"description": MEANINGS[f"any_{family}"][tag], "enum": list(members)}
    names["x-taplo"] = {"docs": {"enumValues": [table["description"] for table in members.values()]}}
    return {
        "type": "object",
        "properties": {tag: names, **{key: _hint(variants) for key, variants in _variants(members).items()}},
        "if": {"required": [tag]},
        "then": _ref(f"{family}_keys"),
    }


def _hint(variants: Mapping[str, Schema]) -> Schema:
    """Return what an editor shows for a key: its meanings, with where each holds, and its values."""
    users: dict[str, list[str]] = {}
    for name, schema in variants.items():
        users.setdefault(schema["description"], []).append(name)
    hint = {"description": "\n\n".join(f"{meaning} ({', '.join(names)})" for meaning, names in users.items())}
    options = [option for schema in variants.values() for option in schema.get("anyOf", [schema])]
    values = dict.fromkeys(value for option in options for value in option.get("enum", ()))
    offers: list[Schema] = [{"enum": list(values)}] if values else []
    offers += [{"items": _ref("op")} for option in options if option.get("items") == _ref("op")]
    return hint | _offered(offers) if offers else hint


def _keys_by_tag(family: str, names: Collection[str]) -> Schema:
    keys = {name: _ref(f"{family}.{name}") for name in names}
    if family == "source":  # as `with_type` decides
        is_windowed = {"anyOf": [{"required": ["length"]}, {"required": ["stride"]}]}
        keys["tokens"] = {"if": is_windowed, "then": keys["tokens"], "else": keys["megatron"]}
    tag = _TAGS[family]
    return {"allOf": [{"if": {"properties": {tag: {"const": name}}}, "then": then} for name, then in keys.items()]}


def _inferred_source(sources: Mapping[str, Schema]) -> Schema:
    """Only the files show the type of a source that has none, so it may have the keys of any type with a path."""
    keys = {}
    for key, variants in _variants(
        {name: each for name, each in sources.items() if "path" in each["required"]}
    ).items():
        checks = [
            {k: v for k, v in schema.items() if k not in ("description", "default")} for schema in variants.values()
        ]
        distinct = [check for at, check in enumerate(checks) if check not in checks[:at]]
        keys[key] = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    return _table(keys, ["path"])


def _offered(options: list[Schema]) -> Schema:
    """Offer `options` for completion, without checking them.

    Editors complete from `anyOf`, but its error says only that nothing matched. The error of an `if` names the key.
    """
    return {"anyOf": [*options, {}]}


def _named(table: Schema) -> Schema:
    return {"type": "object", "additionalProperties": table}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _without_links(table: Schema) -> Schema:
    keys = {
        key: schema and schema | {"description": _LINK.sub(r"\1", schema["description"])}
        for key, schema in table["properties"].items()
    }
    return table | {"properties": keys}


def _format(node: Any, depth: int) -> str:
    line = json.dumps(node)
    if len(line) <= 100 or depth == 4 or not isinstance(node, dict | list):
        return line
    if isinstance(node, dict):
        items = [f"{json.dumps(key)}: {_format(value, depth + 1)}" for key, value in node.items()]
    else:
        items = [_format(value, depth + 1) for value in node]
    indent = "\n" + "  " * depth
    return line[0] + ",".join(f"{indent}  {item}" for item in items) + indent + line[-1]
