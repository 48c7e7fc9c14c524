"""The `settings` command."""

from typing import Annotated

from typer import Argument

from longplay.cli import output


def list_settings(
    agent: Annotated[str | None, Argument(help="List only the settings that this agent reads.")] = None,
) -> None:
    """List every --set key, with its default and meaning."""
    from longplay.settings import AGENT_NAMES, describe_settings

    output.print_table(("key", "default", "meaning"), describe_settings(agent))
    output.print_line(f"Agents: {', '.join(AGENT_NAMES)}")
