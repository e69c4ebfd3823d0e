"""Names the array formats that are mistaken for HDF5 or .npy, with a way to read each."""

from pathlib import Path

from batchwell_workers.formats import npy

HEAD_SIZE = 16  # bytes that `describe` needs


def describe(head: bytes, path: Path) -> str | None:
    """Say what format a file that starts with `head` has, and how to read it.

    Returns a phrase to put after the file's name, or None for an unknown format.
    """
    name = repr(str(path))
    if head.startswith(b"MATLAB 5.0 MAT"):
        return (
            "is a MATLAB 5 file, as MATLAB saves by default, and only version 7.3 can be read. Save it again with "
            "save(..., '-v7.3'), or convert it with `numpy.savez('converted.npz', **{name: value for name, value in "
            f"scipy.io.loadmat({name}).items() if name[0] != '_'}})`"
        )
    if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        return (
            "is a NetCDF-3 file, and only NetCDF-4 can be read. Convert it with "
            f"`xarray.load_dataset({name}).to_netcdf('converted.nc', format='NETCDF4')`"
        )
    if head.startswith(b"\x0e\x03\x13\x01"):
        return "is an HDF4 file, and only HDF5 can be read. Convert it to HDF5 first"
    if head.startswith((b"\x89HDF\r\n\x1a\n", b"MATLAB 7.3 MAT")):
        return 'is an HDF5 file. Use type = "hdf5"'
    if head.startswith(npy.MAGIC):
        return 'is a .npy file. Use type = "arrays"'
    return None
