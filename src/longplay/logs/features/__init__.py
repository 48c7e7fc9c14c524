"""Encodes item, user and context features."""
