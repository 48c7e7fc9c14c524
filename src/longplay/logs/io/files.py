"""Detects the format, compression and encoding of one file, and reads it within limits on size and memory."""

import codecs
import io
import re
import zipfile
from pathlib import PurePath
from typing import IO

import polars as pl
from charset_normalizer import from_bytes
from xopen import xopen

from longplay.errors import InputError
from longplay.logs.io.delimited import read_delimited
from longplay.logs.io.frames import read_frame_table
from longplay.logs.io.json_files import is_json, read_json_table
from longplay.logs.io.line_validation import MAX_LINE_BYTES
from longplay.logs.io.table import ReadOptions, SourceTable, format_name_list, summarize_error
from longplay.logs.io.workbooks import read_workbook_table
from longplay.runtime.resources import get_available_memory

# Lower bounds on the memory that reading needs, in bytes for each byte of text and for each row of Parquet.
TEXT_MEMORY_FACTOR = 2
PARQUET_MEMORY_PER_ROW = 50
_MAX_UNCHECKED_MEMORY_BYTES = 2**26

# A file is rejected as a decompression bomb only if it exceeds both the absolute limit and the ratio.
ALWAYS_ALLOWED_BYTES = 128 * 2**20
MAX_COMPRESSION_RATIO = 100
ALWAYS_ALLOWED_ROWS = 20_000_000
MAX_PARQUET_ROWS_PER_BYTE = 8

DETECTED_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
TABLE_FILE_PATTERN = re.compile(
    r"(?i)[^._].*\.(csv|tsv|txt|dat|json|jsonl|ndjson|parquet|pq|xlsx|inter)(\.(gz|bz2|xz|zst|zip))?$"
)
_PARQUET_SIGNATURE = b"PAR1"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ZIP_SIGNATURE = b"PK\x03\x04"  # also that of xlsx
_DECOMPRESSION_BLOCK_BYTES = 2**23


def read_file_tables(
    file: IO[bytes], source_name: str, member_name: str | None, options: ReadOptions
) -> list[SourceTable]:
    """Reads a file of any supported format.

    Args:
        file: A seekable binary file.
        source_name: The name of the file in messages.
        member_name: The sheet of a workbook or the member of a zip archive to read, or None for the default.
        options: Gives the encoding, identifies the header, and selects the columns to read.

    Returns:
        One table, or one for each selected member of a zip archive.
    """
    try:
        signature = file.read(4)
        file.seek(0)
        if signature == _PARQUET_SIGNATURE:
            return [_read_parquet(file, source_name, options)]
        if signature in (_XLS_SIGNATURE, _ZIP_SIGNATURE):
            return _read_archive(file, source_name, member_name, options)
        file_size = file.seek(0, io.SEEK_END)
        _validate_memory(TEXT_MEMORY_FACTOR * file_size, source_name)
        file.seek(0)
        return [_read_text(_decompress_file(file, source_name), source_name, options)]
    except InputError, MemoryError:
        raise
    except Exception as error:  # each library raises different exception types for a corrupt file
        raise InputError(
            f"{source_name} cannot be read ({summarize_error(error)}). "
            "Save it as CSV, TSV, JSON Lines, xlsx or Parquet."
        ) from None


def _validate_compression_ratio(decompressed_size: int, compressed_size: int, source_name: str) -> None:
    if decompressed_size > max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * compressed_size):
        raise InputError(
            f"{source_name} decompresses to over {ALWAYS_ALLOWED_BYTES >> 20} MB and over {MAX_COMPRESSION_RATIO} "
            "times its size, which is the limit. If you trust it, decompress it first."
        )


def _validate_memory(required_bytes: int, source_name: str) -> None:
    if required_bytes <= _MAX_UNCHECKED_MEMORY_BYTES:
        return
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise InputError(
            f"Reading {source_name} takes over {required_bytes / 1e9:.1f} GB of memory, and "
            f"{available_bytes / 1e9:.1f} GB is free. Pass fewer events or columns, or use a larger machine."
        )


def _decompress_file(file: IO[bytes], source_name: str) -> bytes:
    buffer = io.BytesIO()
    with xopen(file, "rb", threads=0) as stream:
        if stream is file:  # not compressed
            return file.read()
        while buffer.write(stream.read(_DECOMPRESSION_BLOCK_BYTES)):
            _validate_compression_ratio(buffer.tell(), file.tell(), source_name)
    return buffer.getvalue()


def _read_text(content: bytes, source_name: str, options: ReadOptions) -> SourceTable:
    content, encoding = _transcode_to_utf8(content, source_name, options.encoding)
    if b"\n" not in content[:MAX_LINE_BYTES]:
        content = content.replace(b"\r", b"\n")  # classic Mac OS line endings
    if is_json(content, source_name):
        table = read_json_table(content, source_name, options)
    else:
        table = read_delimited(content, source_name, options)
    if encoding == "cp1252" and not options.encoding:
        table = table.add_notes(
            f"{PurePath(source_name).name} is read as Windows-1252. If its letters look wrong, use --set encoding=NAME."
        )
    return table


def _transcode_to_utf8(content: bytes, source_name: str, requested_encoding: str) -> tuple[bytes, str]:
    """Returns `content` as UTF-8 without a byte-order mark, and its original encoding."""
    if content.isascii() and b"\0" not in content[:4096]:  # NUL bytes suggest UTF-16
        return content, "ascii"
    encodings = [requested_encoding] if requested_encoding else DETECTED_ENCODINGS
    match = from_bytes(content, cp_isolation=encodings, threshold=99, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match)[:4096]:
        encoding_names = requested_encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(
            f"{source_name} is not text in {encoding_names}, or contains a NUL. "
            "Specify its encoding with --set encoding=NAME."
        )
    if match.encoding != "utf_8":
        content = match.output()
    return content.removeprefix(codecs.BOM_UTF8), match.encoding


def _read_parquet(file: IO[bytes], source_name: str, options: ReadOptions) -> SourceTable:
    content = file.read()
    query = pl.scan_parquet(content)
    row_count = query.select(pl.len()).collect().item()
    if row_count > max(ALWAYS_ALLOWED_ROWS, MAX_PARQUET_ROWS_PER_BYTE * len(content)):
        raise InputError(
            f"{source_name} has {row_count:,} rows, over the limit of {MAX_PARQUET_ROWS_PER_BYTE} per byte of the "
            "file. Check that it is the right file."
        )
    _validate_memory(PARQUET_MEMORY_PER_ROW * row_count, source_name)
    return read_frame_table(query, source_name, options)


def _read_archive(
    file: IO[bytes], source_name: str, member_name: str | None, options: ReadOptions
) -> list[SourceTable]:
    """Reads a zip archive of tables, or a workbook, which is an xls file or a zip archive with an xl/ directory."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            archive_size = file.seek(0, io.SEEK_END)
            _validate_compression_ratio(sum(member.file_size for member in members), archive_size, source_name)
            if not any(member.filename.startswith("xl/") for member in members):
                return _read_zip_members(archive, source_name, member_name, options)
    file.seek(0)
    return [read_workbook_table(file.read(), source_name, member_name, options)]


def _read_zip_members(
    archive: zipfile.ZipFile, source_name: str, member_name: str | None, options: ReadOptions
) -> list[SourceTable]:
    paths = sorted(member.filename for member in archive.infolist() if not member.is_dir())
    if member_name:
        selected_paths = [path for path in paths if member_name in (path, PurePath(path).name)]
    else:
        selected_paths = [path for path in paths if TABLE_FILE_PATTERN.match(PurePath(path).name)]
    if not selected_paths or any(path.lower().endswith(".zip") for path in selected_paths):
        raise InputError(
            f"{source_name} contains {format_name_list(paths)}. "
            f"Name a table among them, as in {source_name}#FILE, or extract the archive."
        )
    tables = []
    for path in selected_paths:
        tables += read_file_tables(io.BytesIO(archive.read(path)), f"{source_name}#{path}", None, options)
    return tables
