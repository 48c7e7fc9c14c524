"""Reads files and frames into a `Log`: column roles, ids, features, visits and splits."""
