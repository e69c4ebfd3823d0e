"""What the service and its workers must agree on: their messages, and a stream's config keys and plan."""
