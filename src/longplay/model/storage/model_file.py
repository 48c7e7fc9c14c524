"""Reads and writes model directories. A model is one safetensors file, so saving is atomic and loading runs no code."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from longplay.errors import InputError
from longplay.model.storage.codec import decode, encode
from longplay.model.storage.migrations import migrate_structure
from longplay.report.page import render_report_page
from longplay.runtime.atomic_files import PRIVATE_MODE, replace_file

FORMAT_VERSION = 8
MODEL_FILE = "model.safetensors"
REPORT_FILE = "report.json"
HTML_REPORT_FILE = "report.html"
STRUCTURE_TENSOR = "structure"  # holds everything except the arrays, as JSON
# Each of the three files has this marker near its start, which a damaged file usually retains.
FILE_MARKER = b'"longplay":'
FILE_MARKER_SEARCH_BYTES = 64


def _compute_checksum(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _has_file_marker(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FILE_MARKER in file.read(FILE_MARKER_SEARCH_BYTES)


def check_writable_directory(directory: Path) -> None:
    """Raises `InputError` unless `directory`, or else its nearest existing ancestor, is a writable directory."""
    existing_path = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK):
        raise InputError(
            f"Cannot save in {directory}: {existing_path} is not a directory that can be written to. "
            "Choose another directory."
        )


def check_destination(directory: Path, *, for_model: bool = True) -> None:
    """Raises `InputError` if saving in `directory` would fail, or would replace a file that Longplay did not write.

    With `for_model` false, only a report is to be saved, so `directory` must not hold a model.
    """
    check_writable_directory(directory)
    if not for_model and (directory / MODEL_FILE).exists():
        raise InputError(f"{directory} holds a model, whose training report would be replaced. Choose another --out.")
    for file_name in (MODEL_FILE, REPORT_FILE, HTML_REPORT_FILE):
        path = directory / file_name
        if path.exists() and not _has_file_marker(path):
            raise InputError(
                f"{path} was not written by Longplay, and saving would replace it. "
                "Move it, or choose another directory."
            )


def _encode_tensors(contents: Any) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    structure_json = json.dumps(encode(contents, arrays)).encode()
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    tensors[STRUCTURE_TENSOR] = np.frombuffer(structure_json, np.uint8)
    return tensors


def compute_content_hash(contents: Any) -> str:
    """Returns the hexadecimal SHA-256 digest of `contents`, which is any value that the codec can encode."""
    return _compute_checksum(_encode_tensors(contents))


def serialize_contents(contents: Any) -> bytes:
    """Returns the bytes of a model file that holds `contents`."""
    tensors = _encode_tensors(contents)
    header = {"format_version": FORMAT_VERSION, "sha256": _compute_checksum(tensors)}
    return save(tensors, {"longplay": json.dumps(header)})


def write_model_directory(directory: Path, contents: Any, report: Mapping[str, Any]) -> None:
    """Writes `report` as JSON and HTML in `directory`, and `contents` as its model file unless that is None."""
    check_destination(directory, for_model=contents is not None)
    # Rendering comes first, so that an invalid report leaves the directory unchanged.
    report_json = json.dumps(report, indent=2, allow_nan=False) + "\n"
    report_files = {REPORT_FILE: report_json.encode(), HTML_REPORT_FILE: render_report_page(report).encode()}
    directory.mkdir(parents=True, exist_ok=True)
    if contents is not None:
        replace_file(directory / MODEL_FILE, serialize_contents(contents), PRIVATE_MODE)
    for file_name, content in report_files.items():
        replace_file(directory / file_name, content)


def read_model_directory(directory: Path) -> Any:
    """Returns the contents of the model file in `directory`."""
    path = directory / MODEL_FILE
    if not path.is_file():
        raise InputError(
            f"{directory} is not a model directory: it has no {MODEL_FILE}. "
            "Pass a directory that `longplay train` wrote."
        )
    return read_model_file(path)


def read_model_file(path: Path) -> Any:
    """Returns the contents of the model file at `path`, after verifying its checksum and migrating its format."""
    damaged_file_error = InputError(f"{path} is damaged. Restore it from a copy, or train the model again.")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["longplay"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version = header["format_version"]
        expected_checksum = header["sha256"]
    except SafetensorError, KeyError, TypeError, ValueError:
        raise damaged_file_error from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}. Check its permissions.") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this Longplay reads 1 to {FORMAT_VERSION}. Upgrade Longplay."
        )
    if _compute_checksum(arrays) != expected_checksum:
        raise damaged_file_error
    structure = json.loads(arrays[STRUCTURE_TENSOR].tobytes())
    return decode(migrate_structure(structure, arrays, version), arrays)
