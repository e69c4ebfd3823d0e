"""Streams as the service sees them, and trainers' subscriptions to them."""
