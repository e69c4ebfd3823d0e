"""From an address to a batch, for each kind of stream."""
