"""The HTTP server and its routes, built on aiohttp."""
