"""The parts of a Loader: its position, its prefetching, and the conversion of batches for the trainer."""
