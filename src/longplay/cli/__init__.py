"""The `longplay` command: thin wrappers of the Python API.

Each command imports its dependencies when it runs, so that `--help` imports no JAX, NumPy or Polars. A command's
docstring is its help text, and each parameter is documented by its own `help`.
"""
