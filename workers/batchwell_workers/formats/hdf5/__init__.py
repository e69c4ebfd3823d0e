"""Reading HDF5 files, and the conventions that NetCDF, MATLAB, pandas and AnnData lay over them."""
