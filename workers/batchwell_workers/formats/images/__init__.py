"""Decoding images, and reading the annotations that lie beside them."""
