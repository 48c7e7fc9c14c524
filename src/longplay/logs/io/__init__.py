"""Reads and writes tables."""
