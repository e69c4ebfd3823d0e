"""From an address to a batch. `stream.py` joins an order, a sample reader and a batch builder."""
