"""The model file: its schema, codec and migrations."""
