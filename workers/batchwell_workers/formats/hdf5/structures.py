"""Recognises objects of other libraries, such as sparse matrices, whose datasets' rows are not the data's rows."""

from typing import Any, NamedTuple

from batchwell_workers.formats.hdf5.library import h5py, text_attribute
from batchwell_workers.storage.folders import Item

MATLAB_NUMBERS = {
    "double",
    "single",
    "logical",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}

_DENSE = 'Save it as a dense array, read it with type = "dataset", or leave it out with `fields`'
_NUMERIC = 'Save its content as a numeric array, or read it with type = "dataset"'


class Structure(NamedTuple):
    """A group or dataset that cannot be served."""

    path: str
    what: str
    fix: str
    is_data: bool  # whether it is likely the data itself, so that serving the rest without it would mislead


def recognise(item: Item, node: Any) -> Structure | None:
    """Return the structure that a group or dataset holds, or None if it holds plain arrays."""
    matlab_class = text_attribute(node, "MATLAB_class")
    if "MATLAB_sparse" in node.attrs:
        return Structure(node.name, "a MATLAB sparse matrix", _DENSE, True)
    if "MATLAB_empty" in node.attrs:  # its dataset holds the shape
        return Structure(node.name, "an empty MATLAB array", _NUMERIC, False)
    if matlab_class and matlab_class != "struct" and matlab_class not in MATLAB_NUMBERS:
        return Structure(node.name, f"a MATLAB {matlab_class} array", _NUMERIC, False)
    if not isinstance(node, h5py().Group):
        return None
    if matlab_class == "struct" and any("MATLAB_class" not in member.attrs for member in node.values() if member):
        return Structure(node.name, "a MATLAB struct array", _NUMERIC, False)
    if "pandas_type" in node.attrs:
        table = f"pandas.read_hdf({str(item.path)!r}, {node.name!r})"
        fix = f"Convert it with `pandas.DataFrame({table}).to_parquet('converted.parquet')`, and serve that file"
        return Structure(node.name, "a table that pandas wrote, with its columns packed into blocks", fix, True)
    if all(part in node for part in ("data", "indices", "indptr")):
        return Structure(node.name, "a sparse matrix, as AnnData and SciPy store one", _DENSE, True)
    return None
