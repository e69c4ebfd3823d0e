"""The code that runs in a graph's nodes, and the encodings (forms) in which requests reach them."""
