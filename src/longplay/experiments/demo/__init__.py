"""The offline and live demos."""
