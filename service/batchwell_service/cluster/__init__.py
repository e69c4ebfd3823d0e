"""Replicas on Ray, and the head: the process that serves one address in front of them."""
