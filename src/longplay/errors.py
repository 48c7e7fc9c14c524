"""The exception for errors that the caller can correct."""


class InputError(ValueError):
    """Invalid input. The message states the cause, the location and the fix. Commands exit with status 2."""
