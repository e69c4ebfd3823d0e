"""Reads video through PyAV. Any frame can be read, with the pixels that a decode from the start would give."""
