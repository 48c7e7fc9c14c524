"""Infers the role of each column and the reward rule."""
