"""Reading and checking a config, from a file, a data path, flags and environment variables."""
