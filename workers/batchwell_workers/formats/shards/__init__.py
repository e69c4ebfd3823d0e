"""WebDataset shards: what is in one, which members make a sample, and what each member means."""
