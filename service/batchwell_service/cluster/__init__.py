"""Replicas on Ray, and the one address in front of them."""
