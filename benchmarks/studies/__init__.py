"""The studies of docs/benchmarks.md. Each `run_*_study` function yields the rows of one result table."""

from typing import Any

type ResultRow = dict[str, Any]  # by column label
