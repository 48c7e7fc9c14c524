"""Converts the rows of a table to ordered events."""
