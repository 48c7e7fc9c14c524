"""The `tune` command."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from longplay.cli import options, output, reports
from longplay.report.page import format_interval_bounds

DEFAULTS_TRIAL_INDEX = 0  # the trial that uses the default settings

RangesOption = Annotated[
    options.KeyValueStrings,
    Option(
        "--range",
        metavar="KEY=VALUES",
        help="A setting's search range, as LOW..HIGH or A,B,C. Replaces the default search space. Repeatable.",
    ),
]


def tune_settings(
    log_source: options.LogArgument,
    items_path: options.ItemsOption = None,
    users_path: options.UsersOption = None,
    columns: options.ColumnsOption = None,
    rewards: options.RewardsOption = None,
    settings: options.SettingsOption = None,
    query: options.QueryOption = None,
    config_path: options.ConfigOption = None,
    agent: Annotated[str, Option(help="The agent to tune; see `longplay settings`.")] = "auto",
    trials: Annotated[int, Option(min=1, help="The number of trials. The first uses the defaults.")] = 24,
    ranges: RangesOption = None,
    seed: options.SeedOption = 0,
    output_directory: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="Train a model with the best settings, and save it in this directory."),
    ] = None,
    ray: options.RayOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Search for an agent's best settings, evaluating each trial on the log's latest events."""
    from longplay.model.storage.model_file import check_destination
    from longplay.runtime.cluster import connect_cluster
    from longplay.settings import validate_agent_name
    from longplay.training.train import train
    from longplay.training.tuning.tune import tune

    validate_agent_name(agent)
    if output_directory:
        check_destination(output_directory)
    search_ranges = options.parse_ranges(ranges)
    with connect_cluster(ray):
        log = options.read_log_from_options(
            log_source, items_path, users_path, columns, rewards, settings, query, config_path
        )
        result = tune(log, agent, trials, seed, ranges=search_ranges, progress=True)
        # The result is printed before the final training, so that a failure there does not lose the search.
        if as_json:
            output.print_json(result)
        else:
            _print_tuning_result(result)

        if output_directory:
            model = train(log, agent, seed, settings=result["settings"], progress=True)
            model.save(output_directory)
            if not as_json:
                reports.print_model_location(output_directory)


def _print_tuning_result(result: Mapping[str, Any]) -> None:
    metric = result["measure"].replace("_", " ")
    _print_trials(result["trials"], result["best"], metric)
    output.print_line(f"Evaluated on {result['events']:,} later events, which no trial was trained on.")
    if result["judged"] != result["agent"]:
        output.print_line(f"The trials trained {result['judged']}, since such events cannot evaluate planning.")

    if result["best"] == DEFAULTS_TRIAL_INDEX:
        output.print_line("No trial beat the defaults.")
    elif result["change"]:
        _print_improvement(result["change"], metric)

    arguments = []
    for key, value in result["settings"].items():
        arguments += ["--set", f"{key}={value}"]
    output.print_line(shlex.join(arguments))


def _print_trials(trials: list[Mapping[str, Any]], best_index: int, metric: str) -> None:
    rows = []
    for index, trial in enumerate(trials):
        annotations = []
        if index == DEFAULTS_TRIAL_INDEX:
            annotations.append("defaults")
        if index == best_index:
            annotations.append("best")
        score = "failed" if trial["failure"] else f"{trial['value']:.4f}"
        setting_values = map(str, trial["settings"].values())
        rows.append((str(index), *setting_values, score, ", ".join(annotations)))
    output.print_table(("trial", *trials[0]["settings"], metric, ""), rows, wide=True)


def _print_improvement(change: Mapping[str, Any], metric: str) -> None:
    description = f"{change['mean']:+.3g}"
    bounds = format_interval_bounds(change)
    if bounds:
        description += f" (95% over users: {bounds})"
    output.print_line(
        f"Against the defaults, {metric} changed by {description}. "
        "The same events selected the best trial, so expect less on new ones."
    )
