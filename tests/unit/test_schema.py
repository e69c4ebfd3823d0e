"""The config's JSON Schema agrees with the service, and the files that are made from the keys are up to date."""

import contextlib
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import msgspec
import pytest

from batchwell.errors import ConfigError
from batchwell_service.config.schema import MEANINGS, declared_tables
from batchwell_service.config.settings import Server
from batchwell_workers.graphs.spec import NodeSpec
from batchwell_workers.ops import OPS, op_class
from batchwell_workers.pipeline.batch_ops import BatchOps
from batchwell_workers.pipeline.chain import Chain
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.spec import BucketSpec, PackSpec
from batchwell_workers.sources import SOURCES, source_class

ROOT = Path(__file__).parents[2]
SCHEMA_FILE = ROOT / "config" / "batchwell.schema.json"
SCHEMA = json.loads(SCHEMA_FILE.read_text())
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
STREAM = '[streams.a]\nsource = { path = "photos" }\n'
# A value for each key that a table cannot do without.
NEEDED = {"size": 8, "dtype": "uint8", "seconds": 1, "tokenizer": "t", "call": "a.py:f", "ops": [{"op": "normalize"}]}
NEEDED |= {"path": "p", "samples": 1, "length": 8, "by": "x"}
PROBES = [0, 1, 3, 0.5, -1, True, False, "x", "1GiB", "auto", [], [1, 3], [0.1, 0.5], ["x"], [[1, 2]], {}, {"x": "y"}]


def errors(text):
    """Return the schema's complaints about a config. An editor sees a date as a string."""
    config = json.loads(json.dumps(tomllib.loads(text), default=str))
    return [f"{error.json_path}: {error.message}" for error in VALIDATOR.iter_errors(config)]


def fits(definition, table):
    return VALIDATOR.evolve(schema=SCHEMA["definitions"][definition]).is_valid(table)


def least_table(struct):
    needed = NEEDED | {"fields": {"a": "b"} if struct.__name__ == "Rename" else ["a"]}
    return {field.name: needed[field.name] for field in msgspec.structs.fields(struct) if field.required}


def test_the_generated_files_are_up_to_date():
    subprocess.run([sys.executable, ROOT / "tools" / "reference.py", "--check"], check=True)
    jsonschema.Draft7Validator.check_schema(SCHEMA)


def test_the_command_needs_no_extra():
    extras = "av fsspec h5py huggingface_hub imagecodecs jinja2 onnx onnxruntime pyarrow ray soundfile soxr tifffile"
    absent = dict.fromkeys([*extras.split(), "tokenizers", "torch", "transformers"])
    code = f"import sys; sys.modules |= {absent}; from batchwell_service.cli import main; sys.exit(main(['schema']))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stdout == SCHEMA_FILE.read_bytes()


def test_no_meaning_is_left_of_a_key_that_is_gone():
    tables = declared_tables()
    described = {name: MEANINGS[name] for name in MEANINGS.keys() - {"config", "source", "op"}}
    described |= {f"{family}.{name}": keys for family in ("source", "op") for name, keys in MEANINGS[family].items()}
    for name, keys in described.items():
        users = [each for each in tables if each == name or name == f"any_{each.partition('.')[0]}"]
        assert keys.keys() - {"_about", "_page"} <= {key for each in users for key in tables[each]["properties"]}, name
        assert users, name


def test_every_example_is_valid():
    files = [*ROOT.glob("config/*.toml"), *ROOT.glob("examples/**/*.toml")]
    for file in files:
        assert (file.parent / re.match(r"#:schema (.*)", file.read_text())[1]).resolve() == SCHEMA_FILE.resolve()
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    released = ROOT.glob("tests/released/**/*.toml")
    texts = [*(file.read_text() for file in [*files, *released]), *re.findall(r"```toml\n(.*?)```", pages, re.S)]
    assert len(texts) > 30 and [error for text in texts for error in errors(text)] == []


@pytest.mark.parametrize(
    "text",
    [
        '[server]\nmemory = "1GiB"\nqueue = "auto"\nsample_timeout = 5\n' + STREAM + 'ops = "val"\nmax_bad = "1%"',
        '[streams.a]\nsource = { path = ["a.csv", "b.csv"], header = false, window = 2, retry = "5m" }',
        '[streams.a]\nsource = { path = "p", metadata = { path = "labels.csv", encoding = "cp1252" } }',
        '[streams.a]\nsource = { type = "tokens", path = "corpus", dtype = "int8" }',
        '[streams.a]\nsource = { type = "mix", streams = { b = 1 } }\nexclude = { b = [17, "3.jsonl"] }',
        STREAM + 'ops = [{ op = "chat", tokenizer = "t", date = 2024-05-01 }]',
        STREAM + 'changes = [{ epoch = 1, weights = false, ops = "train" }, { epoch = 2, offset = 3, exclude = "x" }]',
        '[graphs.g.nodes.n]\nops = [{ op = "flip" }]\nmax_wait = 0.002',
    ],
)
def test_the_less_usual_forms_are_valid(text):
    assert errors(text) == []


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[stream.a]", "'stream' was unexpected"),
        ("[server]\nport = '80'", "$.server.port"),
        ("[streams.a]\nbatch_size = 8", "'source' is a required"),
        (STREAM + "batchsize = 8", "'batchsize' was unexpected"),
        (STREAM + "batch_size = 0", "minimum of 1"),
        (STREAM + "last = 'skip'", "$.streams.a.last"),
        (STREAM + "ops = 'test'", "$.streams.a.ops: 'test'"),
        (STREAM + "ops = [{ op = 'rezise', size = 8 }]", "ops[0].op: 'rezise'"),
        (STREAM + "ops = [{ op = 'flip', size = 8 }]", "'size' was unexpected"),
        (STREAM + "ops = [{ op = 'resize' }]", "'size' is a required"),
        (STREAM + "ops = [{ size = 8 }]", "'op' is a required"),
        (STREAM + "ops = [{ op = 'erase', scale = [0.1, 2] }]", "scale[1]"),
        (STREAM + "ops = [{ op = 'one_of', ops = [{ op = 'flip', p = 2 }] }]", "ops[0].ops[0].p"),
        (STREAM + "outputs = { small = [{ op = 'resize', size = '8' }] }", "outputs.small[0].size"),
        (STREAM + "pack = { lenght = 8 }", "'lenght' was unexpected"),
        (STREAM + "buckets = { by = 'audio', rows = 1.5 }", "buckets.rows"),
        (STREAM + "changes = [{ epoch = 1, seed = 2 }]", "'seed' was unexpected"),
        ("[streams.a]\nsource = { type = 'image', path = 'p' }", "source.type: 'image'"),
        ("[streams.a]\nsource = { type = 'images', path = 'p', window = 2 }", "'window' was unexpected"),
        ("[streams.a]\nsource = { path = 'p', clases = false }", "'clases' was unexpected"),
        ("[streams.a]\nsource = { call = 'a.py:f' }", "'path' is a required"),
        ("[streams.a]\nsource = { type = 'mix', samples = 1, phases = [{ streams = { b = 1 } }] }", "'at' is a req"),
        ("[streams.a]\nsource = { type = 'mix' }", "$.streams.a.source"),
        ("[graphs.g.nodes.n]\nmodle = 'a.onnx'", "'modle' was unexpected"),
    ],
)
def test_a_mistake_is_named(text, named):
    assert named in "\n".join(errors(text))


@pytest.mark.parametrize(
    ("key", "value", "hint"),
    [("yolo", "pose", "'poses'"), ("decode", "store", "'stored'"), ("coco_fields", ["mask"], "masks")],
)
def test_the_service_suggests_a_value_from_any_part_of_a_type(key, value, hint):
    with pytest.raises(ConfigError, match=f"not a known value.*{hint}"):
        parse({"path": "p", key: value}, source_class("images").Params, "source")


def test_no_value_that_the_service_takes_is_marked():
    structs = [(f"op.{name}", op_class(place), {}) for name, place in OPS.items()]
    structs += [(f"source.{name}", source_class(name).Params, {}) for name in SOURCES if name != "tokens"]
    structs += [("source.tokens", source_class("tokens").Params, {"length": 8}), ("server", Server, {})]
    structs += [("pack", PackSpec, {}), ("buckets", BucketSpec, {"rows": 1}), ("node", NodeSpec, {"model": "m"})]
    taken = []
    for name, struct, more in structs:
        least = least_table(struct) | more
        keys = [key for key in struct.__struct_fields__ if key != "metadata"]  # its table is checked at a later step
        for table in (least | {key: value} for key in keys for value in PROBES):
            with contextlib.suppress(ConfigError):
                parse(table, struct, name)
                taken.append((name, table))
    assert len(taken) > 500 and [each for each in taken if not fits(*each)] == []


@pytest.mark.parametrize(("definition", "chain"), [("sample_op", Chain), ("batch_op", BatchOps)])
def test_an_op_is_allowed_where_the_service_allows_it(definition, chain):
    tables, allowed = [{"op": name, **least_table(op_class(place))} for name, place in OPS.items()], []
    for table in tables:
        with contextlib.suppress(ConfigError):
            chain([table], "s")
            allowed.append(table)
    assert 10 < len(allowed) < len(tables) and [table for table in tables if fits(definition, table)] == allowed
