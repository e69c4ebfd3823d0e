"""Small helpers for the whole service: logging, progress bars, asyncio tasks and writing a file whole."""
