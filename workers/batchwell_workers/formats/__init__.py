"""The readers of file formats. `sources/` turns what they read into samples."""
