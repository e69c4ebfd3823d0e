"""Deciding which batch is built next and which frames are kept, and handing that work to the pool."""
