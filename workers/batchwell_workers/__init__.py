"""What runs in a worker: order, sources, ops and collation. No asyncio and no HTTP."""
