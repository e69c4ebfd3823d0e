"""What runs in a graph's node, and the forms in which requests reach it."""
