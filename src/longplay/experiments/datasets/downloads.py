"""The table of public datasets, and the download of those that need no registration."""

import shutil
import tarfile
import tomllib
import zipfile
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from longplay.errors import InputError


class PublicDataset(NamedTuple):
    """One entry of public.toml. The field names are the JSON keys of `longplay data --json`."""

    holds: str  # a description of the contents
    credit: str
    terms: str  # the licence
    page: str  # the URL of the publisher's page
    log: str  # a glob pattern for the events file in the archive
    items: str | None = None  # a glob pattern for the items file
    url: str | None = None  # of the archive; None if it cannot be downloaded automatically
    checksum: str | None = None  # of the archive, as ALGORITHM:DIGEST


def _load_public_datasets() -> dict[str, PublicDataset]:
    entries = tomllib.loads(files(__package__).joinpath("public.toml").read_text())
    return {name: PublicDataset(**fields) for name, fields in entries.items()}


PUBLIC_DATASETS = _load_public_datasets()


def download_dataset(name: str, data: Path, mirror: str | None = None) -> Path:
    """Downloads, verifies and extracts a dataset. On failure it keeps none of the files.

    Args:
        name: A key of `PUBLIC_DATASETS`.
        data: The data directory, which is created if necessary.
        mirror: A base URL that serves the publisher's archive under the same file name.

    Returns:
        The dataset's directory, `data / name`.
    """
    import pooch

    if name not in PUBLIC_DATASETS:
        raise InputError(f"Unknown data set {name!r}. Use one of: {', '.join(PUBLIC_DATASETS)}.")
    dataset = PUBLIC_DATASETS[name]
    if not dataset.url:
        raise InputError(
            f"{name} cannot be downloaded automatically ({dataset.terms}). Download it from {dataset.page}"
        )
    dataset_directory = data / name
    if dataset_directory.exists() and not is_empty_directory(dataset_directory):
        raise InputError(f"{dataset_directory} is already there. Use it, move it, or choose another --data.")

    archive_name = dataset.url.rpartition("/")[2]
    url = f"{mirror.rstrip('/')}/{archive_name}" if mirror else dataset.url
    data.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel("WARNING")
    with TemporaryDirectory(prefix=".", dir=data) as temporary_directory:
        extracted_directory = Path(temporary_directory, name)
        try:
            archive_path = pooch.retrieve(url, dataset.checksum, archive_name, temporary_directory)
            _extract_archive(archive_path, extracted_directory)
        except (ValueError, shutil.ReadError, tarfile.TarError, zipfile.BadZipFile) as error:
            cause = str(error).partition("\n")[0]
            raise OSError(f"{url} is not the file that was expected, and nothing was kept: {cause}") from None
        extracted_directory.replace(dataset_directory)
    return dataset_directory


def is_empty_directory(path: Path) -> bool:
    """Returns whether `path` is a directory without entries."""
    return path.is_dir() and not any(path.iterdir())


def _extract_archive(archive_path: str, output_directory: Path) -> None:
    if archive_path.endswith(".zip"):
        shutil.unpack_archive(archive_path, output_directory)
    else:
        # The filter rejects tar members outside `output_directory`. The zip extractor does not accept one.
        shutil.unpack_archive(archive_path, output_directory, filter="data")
