"""The routes, on aiohttp."""
