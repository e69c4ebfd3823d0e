"""Decoding and resampling audio."""
