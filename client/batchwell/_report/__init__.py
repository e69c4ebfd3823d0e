"""The destinations of a Reporter: the service, TensorBoard and picture files."""
