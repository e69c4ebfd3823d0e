"""From samples to a batch, and from a batch to its bytes."""
