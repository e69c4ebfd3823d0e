"""Finding and reading data files, here or behind a URL, only while they are the files that were listed."""
