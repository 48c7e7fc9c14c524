"""Compares Longplay with peer libraries. docs/benchmarks.md gives the method and the results.

`speed` builds the speed table, and `studies` has the other experiments. Both time each system in a process of its
own, by running a file of `scripts` (Longplay) or of `peers` (another library, in its own virtual environment).
"""
