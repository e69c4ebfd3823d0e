"""The parts of a Loader: its position, its prefetching, and the shape in which it hands batches over."""
