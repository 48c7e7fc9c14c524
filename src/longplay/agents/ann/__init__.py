"""Approximate nearest-neighbour search in a large catalogue."""
