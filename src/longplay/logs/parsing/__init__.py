"""Parses numbers, timestamps, lists and rewards."""
