"""Looks up the presets for publishers' formats in presets.toml, whose header documents their fields."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from longplay.logs.schema.column_names import load_package_toml, normalize_name


class FilePreset(NamedTuple):
    """The layout of a file that has no header: a `[[file]]` entry of presets.toml."""

    publisher: str
    line_pattern: str
    separator: str
    name_pattern: str = ""
    header: Sequence[str] = ()
    flag_columns: Sequence[str] = ()
    matrix_columns: Sequence[str] = ()


class ColumnPreset(NamedTuple):
    """The roles of a table's columns: a `[[log]]` or `[[items]]` entry of presets.toml."""

    publisher: str
    required_columns: Sequence[str]
    columns: Mapping[str, str] = {}
    context: Sequence[str] = ()
    settings: Mapping[str, Any] = {}
    fallback_columns: Mapping[str, str] = {}
    row_filter: Mapping[str, str] = {}
    recency_column: str = ""


_PRESETS_CONFIG = load_package_toml("presets.toml")
_FILE_PRESETS = [FilePreset(**entry) for entry in _PRESETS_CONFIG["file"]]
_COLUMN_PRESETS = {kind: [ColumnPreset(**entry) for entry in _PRESETS_CONFIG[kind]] for kind in ("log", "items")}
# The normalized names of all columns that a log preset may read.
PRESET_COLUMNS = frozenset(
    normalize_name(name)
    for preset in _COLUMN_PRESETS["log"]
    for name in (*preset.required_columns, *preset.context, *preset.fallback_columns.values())
)


def find_file_preset(file_name: str, first_line: str) -> FilePreset | None:
    """Returns the first preset that matches `file_name` and the file's `first_line`, or None."""
    for preset in _FILE_PRESETS:
        if re.match(preset.name_pattern, file_name) and re.match(preset.line_pattern, first_line):
            return preset
    return None


def find_column_preset(column_names: Iterable[str], kind: str = "log") -> ColumnPreset | None:
    """Returns the first preset of `kind`, "log" or "items", whose required columns are all in `column_names`."""
    normalized_names = set(map(normalize_name, column_names))
    for preset in _COLUMN_PRESETS[kind]:
        if normalized_names.issuperset(map(normalize_name, preset.required_columns)):
            return preset
    return None
