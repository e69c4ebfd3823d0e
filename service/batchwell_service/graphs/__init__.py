"""Runs graphs, which pass requests through channels and nodes."""
