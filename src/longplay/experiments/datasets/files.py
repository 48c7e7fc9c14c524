"""Finds and reads the files of public datasets, with errors that name each file's source."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl

from longplay.errors import InputError

COAT_SOURCE = "Coat (Schnabel et al., 2016): https://www.cs.cornell.edu/~schnabts/mnar/"
COAT_COMPLETED_SOURCE = "RL4Rec (Huang et al.), which completed Coat's matrix"
KUAIREC_SOURCE = "KuaiRec (Gao et al., 2022): https://zenodo.org/records/18164998"
KUAIRAND_SOURCE = "KuaiRand-Pure (Gao et al., 2022): https://zenodo.org/records/10439422"
AMAZON_SOURCE = "the Amazon reviews of McAuley et al. (2014), as user_id,item_id rows in each user's order of time"
RETAILROCKET_SOURCE = "Retailrocket's events (Kaggle), as session_id,item_id rows in each session's order of time"


def find_dataset_file(data_directory: Path | None, name: str, source: str) -> Path:
    """Returns the path of a dataset's file, or raises `InputError`.

    Args:
        data_directory: The value of `--data`.
        name: DATASET/FILE. A publisher's archive has subdirectories, so FILE can be at any depth under DATASET.
            The shallowest match is returned.
        source: The file's origin, for error messages.
    """
    if data_directory is None:
        raise InputError(f"This needs {name}, from {source}. Pass the directory that contains it as --data DIR.")
    dataset_name, _, file_pattern = name.partition("/")
    matches = list((data_directory / dataset_name).rglob(file_pattern))
    if not matches:
        raise InputError(f"{data_directory / name} is missing. It comes from {source}. See `longplay data`.")
    return min(matches, key=lambda path: len(path.parts))


def read_csv_columns(path: Path, schema: Mapping[str, type[pl.DataType]]) -> pl.DataFrame:
    """Reads the columns of `schema` from the CSV file `path`, in the order and with the types of `schema`."""
    try:
        return pl.read_csv(path, columns=list(schema), schema_overrides=schema, glob=False).select(*schema)
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot read {', '.join(schema)} from {path}: {cause}. Use the publisher's file.") from None


def read_matrix(path: Path) -> np.ndarray:
    """Reads a two-dimensional array from the whitespace-separated text file `path`."""
    try:
        return np.loadtxt(path, ndmin=2)
    except ValueError as error:
        raise InputError(f"Cannot read {path} as a matrix: {error}. Use the publisher's file.") from None
