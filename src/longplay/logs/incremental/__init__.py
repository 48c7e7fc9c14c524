"""Parses new events with the state of an existing log, and appends them to it."""
