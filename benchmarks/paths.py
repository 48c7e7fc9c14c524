"""The directories that the benchmarks read and write."""

import os
import sys
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).parent
REPOSITORY_DIRECTORY = BENCHMARKS_DIRECTORY.parent
OUTPUT_DIRECTORY = BENCHMARKS_DIRECTORY / "out"


def get_data_directory() -> Path:
    """Returns the directory of public datasets that `LONGPLAY_DATA` names, or exits if it is not set."""
    if "LONGPLAY_DATA" not in os.environ:
        sys.exit("LONGPLAY_DATA is not set. Set it to the directory of public data that docs/benchmarks.md describes.")
    return Path(os.environ["LONGPLAY_DATA"])
