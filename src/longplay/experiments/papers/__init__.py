"""The experiments of each paper, as runs that `reproduce` executes."""
