"""Graphs: requests on their way through channels and nodes."""
