"""Snapshots: the record of which files each stream has, in generations, so that data can grow during a run."""
