"""Lists a group's datasets, and narrows them to those that can be served."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from batchwell.errors import ConfigError, some
from batchwell_workers.batches import tree
from batchwell_workers.formats.hdf5 import attributes, structures
from batchwell_workers.formats.hdf5.attributes import Attributes, Decoding
from batchwell_workers.formats.hdf5.library import h5py, text_attribute
from batchwell_workers.sources.named_arrays import Fields, Outline
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import IndexBuilder

SampleAxis = Literal["first", "last", "stored"]

_MATLAB_INTERNALS = ("#refs#", "#subsystem#")  # the contents of cells and objects
_NETCDF_DIMENSION = "This is a netCDF dimension but not a netCDF variable"  # a dataset that only has a length


class Found(NamedTuple):
    """A dataset, or one member of a compound dataset that has a member of varying length."""

    item: Item
    dataset: str
    member: str | None
    stored: Outline
    structure: structures.Structure | None = None  # the structure that this dataset is, or is a part of
    attributes: Attributes | None = None
    dimensions: tuple[str | None, ...] = ()  # the dimension scale of each axis, as NetCDF has them
    is_matlab: bool = False
    sample_axis: SampleAxis = "stored"
    decoding: Decoding | None = None

    @property
    def served(self) -> Outline:
        """The dataset's dtype and shape after decoding, with the sample axis first."""
        dtype, shape, items = self.stored
        if self.sample_axis == "first":
            shape = shape[::-1]
        elif self.sample_axis == "last":
            shape = (shape[0], *shape[:0:-1])
        return Outline(self.decoding.dtype if self.decoding else dtype, shape, items)


def find(item: Item, group: Any, index: IndexBuilder) -> dict[str, Found]:
    """Return all datasets under a group, by relative path."""
    return dict(_walk(item, group, group.name, [], None, index))


def _walk(
    item: Item, group: Any, root: str, above: list[Any], within: structures.Structure | None, index: IndexBuilder
) -> Iterator[tuple[str, Found]]:
    """Yield each dataset under a group with its relative path. Links are followed, except in cycles."""
    within = within or structures.recognise(item, group)
    for name in group:
        if name in _MATLAB_INTERNALS:
            continue
        node, path = group.get(name), f"{root.rstrip('/')}/{name}"
        if node is None:
            raise ConfigError(f"{path} in {item} is a broken link. Fix it, or choose a `group` without it.")
        if isinstance(node, h5py().Group) and node not in [*above, group]:
            if len(above) >= tree.MAX_FIELD_DEPTH:
                index.note(f"left out {path}, which lies more than {len(above)} groups deep. `group` can reach it.")
                continue
            for key, found in _walk(item, node, path, [*above, group], within, index):
                yield f"{name}/{key}", found
        elif isinstance(node, h5py().Dataset) and not text_attribute(node, "NAME").startswith(_NETCDF_DIMENSION):
            for found in _members(item, node, path, within, index):
                yield f"{name}/{found.member}" if found.member else name, found


def _members(
    item: Item, dataset: Any, path: str, within: structures.Structure | None, index: IndexBuilder
) -> Iterator[Found]:
    try:
        dtype, shape = dataset.dtype, dataset.shape or ()
    except (TypeError, ValueError) as error:
        index.note(f"left out {path}, whose type NumPy lacks: {error}")
        return
    if path.endswith("/codes") and text_attribute(dataset.parent, "encoding-type") == "categorical":
        dtype = _as_enum(dtype, dataset.parent["categories"][()].tolist())
    for member in dtype.names if dtype.names and dtype.hasobject else [None]:
        own = dtype[member] if member else dtype
        found = Found(item, path, member, Outline(own.base, (*shape, *own.shape), item_dtype(own.base)), within)
        if len(dataset.attrs):  # most datasets have none, and a file may have very many datasets
            structure = structures.recognise(item, dataset)
            found = found._replace(
                structure=within or (structure and structure._replace(path=path)),
                attributes=attributes.read(dataset),
                dimensions=_dimensions(dataset),
                is_matlab=text_attribute(dataset, "MATLAB_class") in structures.MATLAB_NUMBERS and len(shape) > 1,
            )
        yield found


def _as_enum(codes: np.dtype[Any], categories: list[Any]) -> Any:
    """Return an enum dtype for the codes of an AnnData categorical column.

    AnnData numbers the categories separately in each file, so the codes need the same check across shards as an enum.
    """
    names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in categories]
    return h5py().enum_dtype({name: code for code, name in enumerate(names)}, codes)


def _dimensions(dataset: Any) -> tuple[str | None, ...]:
    if text_attribute(dataset, "CLASS") == "DIMENSION_SCALE":
        return (dataset.name,)
    try:
        return tuple(
            dataset.file[scales[0]].name if len(scales) else None for scales in dataset.attrs["DIMENSION_LIST"]
        )
    except (KeyError, ValueError):  # the dataset has no dimension scales, or was copied without them
        return ()


def item_dtype(dtype: np.dtype[Any]) -> str | None:
    """Return the dtype of the items in a variable-length row.

    Returns None for text and for fixed-size dtypes, and "" for objects that cannot be served.
    """
    if not dtype.hasobject or h5py().check_string_dtype(dtype):
        return None
    inner = h5py().check_vlen_dtype(dtype)
    return str(np.dtype(inner).newbyteorder("<").str) if inner is not None and np.dtype(inner).kind in "biufc" else ""


def expand_groups(fields: Fields, known: list[str]) -> dict[str, str] | None:
    """Return `fields` as a map of new name to stored name, with each group expanded to its datasets."""
    if fields is None:
        return None
    chosen: dict[str, str] = {}
    for new, old in fields.items() if isinstance(fields, dict) else zip(fields, fields, strict=True):
        new, old = new.strip("/"), old.strip("/")
        chosen |= {new + name.removeprefix(old): name for name in known if name.startswith(f"{old}/")} or {new: old}
    return chosen


def without_structures(datasets: dict[str, Found], fields: Fields, index: IndexBuilder) -> dict[str, Found]:
    """Leave out or refuse the datasets of a recognised `Structure`, except the parts that `fields` names directly."""
    named = {name.strip("/") for name in (fields.values() if isinstance(fields, dict) else fields or ())}
    kept, left_out = {}, {}
    for name, found in datasets.items():
        if not (structure := found.structure) or (name in named and structure.path != found.dataset):
            kept[name] = found
            continue
        refusal = f"{structure.path} in {found.item} is {structure.what}, which cannot be served. {structure.fix}."
        is_wanted = any(f"{name}/".startswith(f"{each}/") for each in named)
        if is_wanted or (fields is None and structure.is_data):
            raise ConfigError(refusal)
        left_out[f"{structure.path} ({structure.what})"] = refusal
    if left_out and fields is None:
        if not kept:
            raise ConfigError(next(iter(left_out.values())))
        index.note(f"left out what cannot be served: {some(list(left_out), 5)}.")
    return kept


def without_coordinates(datasets: dict[str, Found], index: IndexBuilder) -> dict[str, Found]:
    """Leave out datasets that run along a later axis of the largest one, such as latitudes beside (time, lat, lon)."""
    largest = max(datasets.values(), key=lambda found: math.prod(found.stored.shape), default=None)
    later = set(largest.dimensions[1:]) - {None, *largest.dimensions[:1]} if largest else set()
    aside = [name for name, found in datasets.items() if later.intersection(found.dimensions[:1])]
    if aside:
        index.note(f"left out {some(aside, 5)}: coordinates, or other values that have no row for each sample.")
    return {name: found for name, found in datasets.items() if name not in aside}


def with_matlab_axes(datasets: dict[str, Found], wanted: set[str], axis: SampleAxis | None) -> dict[str, Found]:
    """Choose the axis of samples of each MATLAB array. MATLAB stores axes in reverse, so 100×3 looks like 3×100.

    Args:
        wanted: The names of the datasets that may be served.
        axis: The source's `matlab_samples` key.
    """
    arrays = {name: found for name, found in datasets.items() if found.is_matlab and name in wanted}
    matrices = {name: found.stored.shape[::-1] for name, found in arrays.items() if not _is_vector(found)}
    if axis is None and matrices:
        name, shape = next(iter(matrices.items()))
        raise ConfigError(
            f"{name} in {arrays[name].item} is a MATLAB array of {'×'.join(map(str, shape))}, which does not say "
            f'where its samples are. In a .toml config\'s source, set matlab_samples = "first" for {shape[0]} samples, '
            f'or "last" for {shape[-1]}. "stored" is "last" with each sample\'s axes reversed, as h5py gives them.'
        )
    counts = {shape[0 if axis == "first" else -1] for shape in matrices.values()}

    def axis_of(found: Found) -> SampleAxis:
        # Labels are saved as a row as often as they are saved as a column.
        if axis is None or (axis != "stored" and _is_vector(found) and max(found.stored.shape) in counts):
            return "first" if found.stored.shape[1] > 1 else "stored"
        return "stored" if axis == "last" and len(found.stored.shape) == 2 else axis

    return datasets | {name: found._replace(sample_axis=axis_of(found)) for name, found in arrays.items()}


def _is_vector(found: Found) -> bool:
    return len(found.stored.shape) == 2 and 1 in found.stored.shape
