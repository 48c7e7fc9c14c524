"""User and item state, and its one transition function."""
