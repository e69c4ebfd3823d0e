"""Connections to a service: HTTP, websockets and shared memory, with retries."""
