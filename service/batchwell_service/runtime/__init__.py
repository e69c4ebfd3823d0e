"""Small helpers for the whole service: logging, progress bars and asyncio tasks."""
