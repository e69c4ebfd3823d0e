"""Decides which sample is at each position: shuffling, subsets, weights and mixes.

Tests compare all of it with recorded results (golden vectors), so it must not change.
"""
