"""Generates the command, settings and Python API pages of docs/reference/. Run it with `make docs`.

It reads only public entry points, so that renaming an internal module cannot change the pages.
"""

import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from typer.main import get_command

import longplay
import longplay.research
from longplay.cli.app import app
from longplay.settings import AGENT_NAMES, describe_settings

REFERENCE_DIRECTORY = Path(__file__).resolve().parents[1] / "docs/reference"
GENERATED_NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"

# Exported classes also have members that only the package uses, so the documented ones are listed here.
PUBLIC_METHODS = {
    "Log": ("summary",),
    "Model": ("recommend", "predict", "evaluate", "save"),
    "Agent": ("recommend",),
    "Rule": ("chance",),
    "SlotBySlot": ("scorer",),
    "World": ("of",),
}

# `longplay settings` prefixes the meaning of a key that only one command reads.
SETTINGS_SECTIONS = {"(simulate) ": "Simulation", "(serve) ": "Server", "": "Reading and training"}

DOCSTRING_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: +.*\n?)+)", re.MULTILINE)
DOCSTRING_ENTRY_PATTERN = re.compile(r"([\w*]+): (.*)")


class Setting(NamedTuple):
    """One row of the output of `longplay settings`."""

    key: str
    default: str
    meaning: str


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table of `rows` under `header`."""
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        cells = [cell.replace("|", r"\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def format_code(text: str) -> str:
    """Returns `text` as inline code, or an empty string if `text` is empty."""
    if not text:
        return ""
    return f"`{text}`"


def format_page(title: str, blocks: Iterable[str]) -> str:
    """Returns a Markdown page with the heading `title` and the non-empty `blocks`."""
    return "\n\n".join([f"# {title}", GENERATED_NOTICE, *filter(None, blocks)]) + "\n"


def format_parameter(parameter: Any) -> str:
    """Returns a command's argument or option as it is typed, such as `--out DIR`."""
    placeholder = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return placeholder
    flags = ", ".join(parameter.opts)
    if parameter.is_flag:
        return flags
    return f"{flags} {placeholder}"


def format_default(parameter: Any) -> str:
    """Returns the Default cell of a command's argument or option."""
    sources = []
    if parameter.envvar:
        sources.append(f"`${parameter.envvar}`")
    if parameter.required:
        sources.append("required")
    elif parameter.default is not None and parameter.default is not False:
        sources.append(format_code(str(parameter.default)))
    return ", otherwise ".join(sources)


def format_usage(name: str, command: Any) -> str:
    """Returns the usage line of the subcommand `name`."""
    words = ["longplay", name]
    has_optional_options = False
    for parameter in command.params:
        if parameter.required:
            words.append(format_parameter(parameter))
        elif parameter.param_type_name == "argument":
            words.append(f"[{format_parameter(parameter)}]")
        else:
            has_optional_options = True
    if has_optional_options:
        words.append("[OPTIONS]")
    return " ".join(words)


def render_commands() -> str:
    """Returns the page of subcommands and their options."""
    blocks = [
        "The exit status is 0 on success, 2 for bad input and 1 for any other error. Progress goes to standard error."
    ]
    root_command: Any = get_command(app)
    for name, command in root_command.commands.items():
        rows = [
            (format_code(format_parameter(parameter)), format_default(parameter), parameter.help or "")
            for parameter in command.params
        ]
        blocks.append(f"## {name}")
        blocks.append(f"```text\n{format_usage(name, command)}\n```")
        blocks.append(inspect.cleandoc(command.help))
        blocks.append(format_table(("Parameter", "Default", "Meaning"), rows))
    return format_page("Commands", blocks)


def list_settings(agent: str | None = None) -> list[Setting]:
    """Returns the rows of `longplay settings` for `agent`, or for all agents."""
    return [Setting(*row) for row in describe_settings(agent)]


def render_agent_settings(agents: Sequence[str]) -> str:
    """Returns a table of the keys and defaults of `agents`, without those that all of them share."""
    assignments_by_agent = {}
    for agent in agents:
        settings = list_settings(agent)
        assignments_by_agent[agent] = [f"{setting.key}={setting.default}" for setting in settings]
    shared_assignments = set.intersection(*map(set, assignments_by_agent.values()))

    agents_by_cell: dict[str, list[str]] = {}
    for agent, assignments in assignments_by_agent.items():
        specific_assignments = [assignment for assignment in assignments if assignment not in shared_assignments]
        cell = ", ".join(map(format_code, specific_assignments))
        agents_by_cell.setdefault(cell, []).append(format_code(agent))
    rows = [(", ".join(names), cell) for cell, names in agents_by_cell.items()]
    return format_table(("Agents", "Settings and defaults"), rows)


def render_settings() -> str:
    """Returns the page of `--set` keys."""
    rows_by_section: dict[str, list[tuple[str, str, str]]] = {}
    for setting in list_settings():
        prefix = next(prefix for prefix in SETTINGS_SECTIONS if setting.meaning.startswith(prefix))
        row = (format_code(setting.key), format_code(setting.default), setting.meaning.removeprefix(prefix))
        rows_by_section.setdefault(SETTINGS_SECTIONS[prefix], []).append(row)

    blocks = [
        "Pass a setting as `--set KEY=VALUE`, as `settings={...}` in Python, or in a "
        "[configuration file](../how-to/prepare-a-log.md#keep-the-options-in-a-file).\n"
        "Some apply only to certain agents, whose [defaults](#settings-by-agent) can differ."
    ]
    for section, rows in rows_by_section.items():
        blocks.append(f"## {section}")
        blocks.append(format_table(("Key", "Default", "Meaning"), rows))
    blocks.append("## Settings by agent")
    blocks.append("This table omits the settings that all agents share. `longplay settings AGENT` prints them too.")
    blocks.append(render_agent_settings(AGENT_NAMES))
    return format_page("Settings", blocks)


def format_docstring_section(section: re.Match[str]) -> str:
    """Returns a Google-style docstring `section` as a Markdown list, or as a paragraph if it has no named entries."""
    title, body = section.groups()
    # Continuation lines are indented further than the entries.
    entries = re.sub(r"\n +", " ", textwrap.dedent(body)).splitlines()
    matches = [DOCSTRING_ENTRY_PATTERN.fullmatch(entry) for entry in entries]
    if not all(matches):
        return f"**{title}:** {' '.join(entries)}\n"
    items = [f"- `{match[1]}`: {match[2]}\n" for match in matches if match]
    return f"**{title}:**\n\n{''.join(items)}"


def format_docstring(documented: Any) -> str:
    """Returns the docstring of the function or class `documented` as Markdown, ignoring any inherited one."""
    docstring = inspect.cleandoc(documented.__doc__ or "")
    is_generated_signature = docstring.startswith(f"{documented.__name__}(")
    if is_generated_signature:
        return ""
    return DOCSTRING_SECTION_PATTERN.sub(format_docstring_section, docstring).strip()


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Returns the signature of `function` as a code block, without annotations, which name internal types."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"```text\n{name}{inspect.Signature(parameters)}\n```"


def render_module(module: ModuleType) -> list[str]:
    """Returns the Markdown blocks for each name in `module.__all__`."""
    blocks = [f"## {module.__name__}"]
    for name in module.__all__:
        exported = getattr(module, name)
        blocks.append(f"### {name}")
        if not inspect.isclass(exported):
            blocks.append(format_signature(name, exported))
        blocks.append(format_docstring(exported))
        for method_name in PUBLIC_METHODS.get(name, ()):
            method = getattr(exported, method_name)
            blocks.append(f"#### {name}.{method_name}")
            blocks.append(format_signature(f"{name}.{method_name}", method))
            blocks.append(format_docstring(method))
    return blocks


def render_python_api() -> str:
    """Returns the page of the public Python functions and classes."""
    introduction = (
        "Bad input raises `longplay.InputError`. [Models and reports](models.md) describes the results, including "
        "`model.report`.\n"
        "`longplay.research` has the parts for [your own agent or world]"
        "(../how-to/run-simulations.md#use-your-own-agent-or-world), and `longplay.gym` registers the\n"
        "[Gymnasium environments](../how-to/run-simulations.md#use-a-world-in-gymnasium)."
    )
    return format_page("Python API", [introduction, *render_module(longplay), *render_module(longplay.research)])


PAGE_RENDERERS = {"commands.md": render_commands, "settings.md": render_settings, "python-api.md": render_python_api}


def write_pages() -> None:
    """Writes each generated page to `REFERENCE_DIRECTORY`."""
    for file_name, render_page in PAGE_RENDERERS.items():
        (REFERENCE_DIRECTORY / file_name).write_text(render_page(), encoding="utf-8")


if __name__ == "__main__":
    write_pages()
