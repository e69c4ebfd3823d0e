"""What the client and the service must agree on: addresses, frames, messages and reported points."""
