"""Finds and reads data files, local or remote. A read fails if the file has changed since it was listed."""
