"""Video through PyAV: a list of its frames, and any of them as a decode from the start would give it."""
