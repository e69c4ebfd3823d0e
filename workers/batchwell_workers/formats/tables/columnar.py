"""Code shared by the Parquet and Arrow readers: schemas, Hugging Face's class names and Ray's tensor shapes."""

import contextlib
import json
import math
import pickletools
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from batchwell.errors import ConfigError
from batchwell_workers.formats.tables.columns import Columns
from batchwell_workers.storage.folders import Item

_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_UNEVEN_TENSOR = "ray.data.arrow_variable_shaped_tensor"


def cast_columns(columns: dict[str, Any], item: Item, schema: pa.Schema) -> pa.Table:
    """Build a table from these columns of one file, cast to the types that all the files share."""
    try:
        table = pa.table({field.name: columns[field.name].cast(field.type) for field in schema})
        table.validate(full=True)
    except pa.ArrowException as error:
        raise ConfigError(f"{item} holds a value that does not fit its column: {error}") from None
    return table


def parse_schema(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


def unify_schemas(table: Columns, schemas: Iterable[tuple[Item, pa.Schema]], wanted: list[str]) -> pa.Schema:
    """Return one schema for the `wanted` columns of all files, and record their classes and tensor shapes."""
    unified = pa.schema([])
    for item, schema in schemas:
        _read_classes(table, item, schema, wanted)
        own = pa.schema([_plain(table, item, field) for field in schema if field.name in wanted])
        try:
            unified = pa.unify_schemas([unified, own] if unified.names else [own], promote_options="permissive")
        except pa.ArrowException as error:
            raise ConfigError(f"{item} differs from the files before it: {error}. Serve them apart.") from None
    return unified


def _read_classes(table: Columns, item: Item, schema: pa.Schema, wanted: list[str]) -> None:
    classes = {}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            if name in wanted and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                classes[name] = [str(label) for label in feature["names"]]
    for name, names in classes.items():
        if table.classes.setdefault(name, names) != names:
            raise ConfigError(
                f"{table.items[0]} and {item} number the classes of {name!r} differently. Serve them apart."
            )


def _plain(table: Columns, item: Item, field: Any) -> Any:
    """Return the field without an extension type or dictionary encoding. Files may differ in using a dictionary."""
    if (shape := _tensor_shape(table, field)) and table.shapes.setdefault(field.name, shape) != shape:
        raise ConfigError(
            f"the tensors of {field.name!r} have the shape {shape} in {item}, and {table.shapes[field.name]} in "
            "the files before it. Serve them apart."
        )
    kind = getattr(field.type, "storage_type", field.type)
    return field.with_type(kind.value_type if pa.types.is_dictionary(kind) else kind).remove_metadata()


def _tensor_shape(table: Columns, field: Any) -> list[int] | None:
    """Return the shape of one row if the column holds tensors that are stored flat, else None."""
    if isinstance(field.type, pa.FixedShapeTensorType):
        order = field.type.permutation
        if order and order != sorted(order):
            raise ConfigError(f"the tensors of {field.name!r} are stored transposed. Leave it out with `fields`.")
        return list(field.type.shape)
    # An extension type is left in the field's metadata, unless the library that defines it has been imported.
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    if name == _RAY_UNEVEN_TENSOR:
        table.note(
            f"the tensors of {field.name!r} differ in shape, so each is served flat as {field.name}/data, beside "
            f"{field.name}/shape. A `call` op can reshape it."
        )
    if name not in _RAY_TENSORS:
        return None
    if isinstance(field.type, pa.ExtensionType):
        return list(field.type.shape)
    return _parse_ray_shape(metadata.get(b"ARROW:extension:metadata", b""), field.name)


def _parse_ray_shape(data: bytes, column: str) -> list[int]:
    """Parse a tensor shape, which Ray writes as JSON or as a pickle. A pickle is scanned for numbers, and never run."""
    with contextlib.suppress(ValueError, TypeError):
        if data.startswith(b"\x80"):
            shape = [number for opcode, number, _ in pickletools.genops(data) if opcode.name.startswith("BININT")]
        else:
            shape = json.loads(data)
        sides = [int(side) for side in shape if side is not None]
        if math.prod(sides) >= 0:
            return sides
    raise ConfigError(f"the shape of the tensors of {column!r} cannot be read. Leave the column out with `fields`.")
