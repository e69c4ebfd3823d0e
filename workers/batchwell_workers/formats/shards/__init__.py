"""WebDataset shards: listing their members, grouping the members into samples, and decoding them."""
