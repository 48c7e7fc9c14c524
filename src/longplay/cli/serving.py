"""The commands that run a server or operate on its event store: `serve`, `deploy`, `rollback` and `export`."""

from contextlib import closing
from typing import Annotated

from typer import Option

from longplay.cli import options, output
from longplay.runtime.resources import disable_gpu_preallocation

DATABASE_HELP = "The event store: a SQLite file, or postgresql://USER:PASSWORD@HOST/DATABASE."
DatabaseUrlOption = Annotated[str, Option("--db", metavar="URL", envvar="LONGPLAY_DB", help=DATABASE_HELP)]


def serve_model(
    model_directory: options.ModelArgument,
    host: Annotated[
        str, Option(help="The address to listen on. Any other than loopback requires LONGPLAY_KEY.")
    ] = "127.0.0.1",
    port: options.PortOption = 8000,
    database_url: Annotated[
        str | None, Option("--db", metavar="URL", envvar="LONGPLAY_DB", help=f"{DATABASE_HELP} Default: MODEL.sqlite")
    ] = None,
    workers: Annotated[int, Option(min=1, max=256, help="The number of worker processes.")] = 1,
    settings: options.SettingsOption = None,
    config_path: options.ConfigOption = None,
) -> None:
    """Serve a model over HTTP, store the feedback, and update the model from it."""
    from longplay.logs.schema.config import read_config_file
    from longplay.serving.api.auth import AuthMiddleware
    from longplay.settings import ServerSettings

    server_settings = ServerSettings().apply_overrides(read_config_file(config_path).server)
    server_settings = server_settings.apply_overrides(options.parse_settings(settings))
    AuthMiddleware.from_environment(host)  # validates the keys before the slow import of JAX
    disable_gpu_preallocation()
    from longplay.serving.server import run_server

    run_server(model_directory, host, port, database_url, workers, server_settings)


def deploy_model(
    model_directory: options.ModelArgument,
    database_url: DatabaseUrlOption,
    skip_canary: Annotated[bool, Option("--now", help="Serve the model to all users, without a canary phase.")] = False,
) -> None:
    """Validate a model, and deploy it to a store's servers as a canary for a fraction of the users."""
    disable_gpu_preallocation()  # a server may be using the GPU
    from longplay.serving.store import registry
    from longplay.serving.store.database import Database

    with closing(Database(database_url)) as database:
        version = registry.deploy_model(database, model_directory, now=skip_canary)
    if skip_canary:
        output.print_line(f"Model {version} is live.")
    else:
        output.print_line(f"Model {version} is the canary. The dashboard shows its results.")


def roll_back_model(database_url: DatabaseUrlOption) -> None:
    """Withdraw the canary model or, if there is none, restore the previous live model."""
    from longplay.serving.store import registry
    from longplay.serving.store.database import Database

    with closing(Database(database_url)) as database:
        output.print_line(registry.roll_back_model(database))


def export(
    database_url: DatabaseUrlOption,
    output_path: options.OutputFileOption = None,
    spreadsheet: options.SpreadsheetOption = False,
) -> None:
    """Export a store's feedback as a log for `train` and `evaluate`."""
    from longplay.logs.io.writer import validate_output_path
    from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN
    from longplay.serving.store.database import Database
    from longplay.serving.store.export import export_feedback

    validate_output_path(output_path, "export", lambda column_names: PROPENSITY_KIND_COLUMN in column_names)
    with closing(Database(database_url)) as database:
        output.write_frames(export_feedback(database), output_path, spreadsheet=spreadsheet)
