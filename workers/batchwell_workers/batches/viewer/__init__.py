"""Answers `format=view`: the parts of a batch that the dashboard shows, each of a bounded size."""
