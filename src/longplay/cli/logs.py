"""The commands that work on data and need no model: `inspect` and `data`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longplay.cli import options, output, reports

DEFAULT_DATA_DIRECTORY = Path("data")


def inspect_log(
    log_source: options.LogArgument,
    items_path: options.ItemsOption = None,
    users_path: options.UsersOption = None,
    columns: options.ColumnsOption = None,
    rewards: options.RewardsOption = None,
    settings: options.SettingsOption = None,
    query: options.QueryOption = None,
    config_path: options.ConfigOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show how a log is parsed, its data quality warnings, and the tasks that it supports."""
    log = options.read_log_from_options(
        log_source, items_path, users_path, columns, rewards, settings, query, config_path
    )
    if as_json:
        output.print_json(log.summary())
    else:
        reports.print_log_summary(log.summary())


def list_or_download_datasets(
    name: Annotated[str | None, Argument(help="The dataset to download.")] = None,
    data_directory: options.DataDirectoryOption = None,
    mirror: Annotated[
        str | None, Option(metavar="URL", help="Download the publisher's archive from this base URL instead.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the public datasets and their licence terms, or download one into --data (default: data/)."""
    from longplay.experiments.datasets.downloads import download_dataset

    if name is None:
        _print_datasets(as_json)
        return
    dataset_directory = download_dataset(name, data_directory or DEFAULT_DATA_DIRECTORY, mirror)
    _print_download(name, dataset_directory, as_json)


def _print_datasets(as_json: bool) -> None:
    from longplay.experiments.datasets.downloads import PUBLIC_DATASETS

    if as_json:
        output.print_json({name: dataset._asdict() for name, dataset in PUBLIC_DATASETS.items()})
        return
    rows = []
    for name, dataset in PUBLIC_DATASETS.items():
        source = f"longplay data {name}" if dataset.url else dataset.page
        rows.append((name, dataset.holds, f"{dataset.terms}. {dataset.credit}", source))
    output.print_table(("name", "holds", "terms", "get it"), rows, wide=True)


def _print_download(name: str, dataset_directory: Path, as_json: bool) -> None:
    from longplay.experiments.datasets.downloads import PUBLIC_DATASETS

    dataset = PUBLIC_DATASETS[name]
    log_path = _find_first_match(dataset_directory, dataset.log)
    items_path = _find_first_match(dataset_directory, dataset.items)
    if as_json:
        output.print_json({"folder": str(dataset_directory), "log": log_path, "items": items_path})
        return

    output.print_line(f"{name} is in {dataset_directory}. Terms: {dataset.terms}. Credit: {dataset.credit}.")
    if dataset.checksum:
        output.print_line("Its checksum was verified.")
    else:
        output.print_line("No checksum is known for it, so it was not verified.")
    if log_path:
        command = f"longplay train {log_path}"
        if items_path:
            command += f" --items {items_path}"
        output.print_line(f"Try: {command}")


def _find_first_match(directory: Path, pattern: str | None) -> str | None:
    """Returns the first path in sorted order that matches `pattern` at any depth of `directory`, if there is one."""
    if not pattern:
        return None
    matches = sorted(directory.rglob(pattern))
    return str(matches[0]) if matches else None
