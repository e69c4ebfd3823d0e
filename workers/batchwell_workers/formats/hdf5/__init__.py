"""Reads HDF5 files, including the conventions that NetCDF, MATLAB, pandas and AnnData add to the format."""
