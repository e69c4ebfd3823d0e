"""Collates samples into a batch, and encodes the batch as bytes."""
