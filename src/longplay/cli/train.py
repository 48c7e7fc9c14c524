"""The `train` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from longplay.cli import options, reports
from longplay.errors import InputError
from longplay.runtime.budget import TimeBudget

CHECKPOINT_DIRECTORY_NAME = "unfinished"  # exists in --out until the model is saved
DEFAULT_AGENT = "auto"


def train_model(
    log_source: options.LogArgument,
    items_path: options.ItemsOption = None,
    users_path: options.UsersOption = None,
    columns: options.ColumnsOption = None,
    rewards: options.RewardsOption = None,
    settings: options.SettingsOption = None,
    query: options.QueryOption = None,
    config_path: options.ConfigOption = None,
    agent: Annotated[
        str, Option(help="The agent to train: auto, planner, myopic, or another from `longplay settings`.")
    ] = DEFAULT_AGENT,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory in which to save the model.")
    ] = Path("model"),
    seed: options.SeedOption = 0,
    budget_seconds: Annotated[
        float | None, Option("--budget", metavar="SECONDS", help="The time limit of training.")
    ] = None,
    base_model_directory: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Update this model incrementally with the events in LOG.")
    ] = None,
    ray: options.RayOption = None,
) -> None:
    """Train a recommender on a log, and report which was selected and why. Run it again to resume if interrupted."""
    budget = TimeBudget.from_seconds(budget_seconds)  # first, so that the imports count against it
    has_configuration = columns or rewards or settings or config_path or agent != DEFAULT_AGENT
    if base_model_directory and has_configuration:
        raise InputError(
            "--from keeps the model's agent, columns, rewards and settings. "
            "Omit --agent, --column, --reward, --set and --config, or train without --from."
        )
    from longplay.model.storage.model_file import check_destination
    from longplay.settings import validate_agent_name
    from longplay.training import checkpoints
    from longplay.training.train import train, train_from

    validate_agent_name(agent)
    check_destination(output_directory)
    checkpoint_directory = output_directory / CHECKPOINT_DIRECTORY_NAME
    run_options: dict[str, Any] = {"checkpoints": checkpoint_directory, "ray": ray, "progress": True}
    if base_model_directory:
        model = train_from(
            base_model_directory,
            log_source,
            seed,
            budget,
            items=items_path,
            users=users_path,
            query=query,
            **run_options,
        )
    else:
        log = options.read_log_from_options(
            log_source, items_path, users_path, columns, rewards, settings, query, config_path
        )
        model = train(log, agent, seed, budget, **run_options)
    model.save(output_directory)
    checkpoints.clear_checkpoints(checkpoint_directory)

    reports.print_training_report(model.report)
    reports.print_model_location(output_directory)
    if budget_seconds is None and not base_model_directory:
        # This fills the compilation cache for the first `recommend`.
        model.recommend_at_log_end(model.users[:1])
