"""Which sample stands at a position: the shuffle, subsets, weights and mixes. Golden vectors pin all of it."""
