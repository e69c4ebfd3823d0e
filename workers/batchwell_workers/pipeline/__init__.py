"""Builds the batch at an address. `stream.py` combines an order, a sample reader and a batch builder."""
