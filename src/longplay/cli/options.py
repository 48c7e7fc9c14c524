"""The arguments and options that several commands share, and their parsers."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from longplay.errors import InputError

if TYPE_CHECKING:
    from longplay.logs.log import Log

KeyValueStrings = list[str] | None  # the values of a repeatable KEY=VALUE option

LogArgument = Annotated[
    str, Argument(metavar="LOG", help="The events: a file, a directory, a glob pattern, or - for standard input.")
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model directory that `train` wrote.")]

JsonOption = Annotated[bool, Option("--json", help="Print only JSON.")]
DataDirectoryOption = Annotated[
    Path | None, Option("--data", metavar="DIR", envvar="LONGPLAY_DATA", help="The directory of public datasets.")
]
RayOption = Annotated[
    str | None, Option("--ray", metavar="ADDRESS", help="Distribute the work over the Ray cluster at this address.")
]
SeedOption = Annotated[int, Option("--seed", min=0, help="The random seed.")]
PortOption = Annotated[int, Option("--port", min=1, max=65_535, help="The port to listen on.")]
OutputFileOption = Annotated[
    Path | None,
    Option("--out", metavar="FILE", help="Write a .csv, .parquet or .xlsx file instead of standard output."),
]
SpreadsheetOption = Annotated[
    bool,
    Option("--spreadsheet", help="Format CSV for a spreadsheet: add a byte-order mark, and ' before ids like -3 too."),
]
QueryOption = Annotated[
    str | None,
    Option(
        "--query", metavar="SQL", help="The query that selects the events, if LOG is a SQLite file or database URL."
    ),
]
ConfigOption = Annotated[
    Path | None, Option("--config", metavar="FILE", help="A TOML file of options. The command line overrides it.")
]
ItemsOption = Annotated[Path | None, Option("--items", metavar="FILE", help="A table of item tags and features.")]
UsersOption = Annotated[Path | None, Option("--users", metavar="FILE", help="A table of user features.")]
ColumnsOption = Annotated[
    KeyValueStrings, Option("--column", metavar="ROLE=NAME", help="Assign a role to a column. Repeatable.")
]
RewardsOption = Annotated[
    KeyValueStrings,
    Option("--reward", metavar="NAME=WEIGHT", help="The reward weight of a column or event type. Repeatable."),
]
SettingsOption = Annotated[
    KeyValueStrings,
    Option("--set", metavar="KEY=VALUE", help="Override a setting; see `longplay settings`. Repeatable."),
]


def parse_settings(assignments: KeyValueStrings) -> dict[str, Any]:
    """Returns the `assignments` of `--set` as a dict."""
    return _parse_assignments(assignments, "--set", "KEY=VALUE")


def parse_ranges(assignments: KeyValueStrings) -> dict[str, Any]:
    """Returns the `assignments` of `--range` as a dict."""
    return _parse_assignments(assignments, "--range", "KEY=VALUES")


def read_log_from_options(
    log_source: str,
    items_path: Path | None,
    users_path: Path | None,
    columns: KeyValueStrings,
    rewards: KeyValueStrings,
    settings: KeyValueStrings,
    query: str | None,
    config_path: Path | None,
) -> Log:
    """Calls `read_log` with the values of LOG, --items, --users, --column, --reward, --set, --query and --config."""
    from longplay.logs.reader import read_log
    from longplay.logs.schema.column_names import MULTI_COLUMN_ROLES

    return read_log(
        log_source,
        items=items_path,
        users=users_path,
        columns=_parse_assignments(columns, "--column", "ROLE=NAME", multi_valued_keys=MULTI_COLUMN_ROLES),
        rewards=_parse_assignments(rewards, "--reward", "NAME=WEIGHT"),
        settings=parse_settings(settings),
        query=query,
        config=config_path,
    )


def _parse_assignments(
    assignments: KeyValueStrings, option: str, syntax: str, multi_valued_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Parses KEY=VALUE strings.

    Args:
        assignments: The strings.
        option: The option's name, for error messages.
        syntax: The option's expected format, for error messages.
        multi_valued_keys: The keys whose values are collected in a list. Any other key must have only one value.
    """
    values_by_key: dict[str, Any] = {}
    for assignment in assignments or ():
        key, separator, value = assignment.partition("=")
        if not key or not separator:
            raise InputError(f"Cannot parse {option} {assignment!r}. Write it as {option} {syntax}.")
        if key in multi_valued_keys:
            values_by_key.setdefault(key, []).append(value)
        elif key in values_by_key and values_by_key[key] != value:
            raise InputError(f"{option} sets {key} twice, to {values_by_key[key]!r} and {value!r}. Remove one.")
        else:
            values_by_key[key] = value
    return values_by_key
