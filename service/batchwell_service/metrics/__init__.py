"""Measurements, the verdicts drawn from them, and their output formats."""
