"""Runs the code blocks of the README and the tutorial in order, in a temporary directory.

`sh` and `python` blocks are executed. Each line of a `text` block must occur in the output of the preceding block.
"""

import io
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from longplay.cli.app import app

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"

# These install packages, use the network, block or take a minute. Each value says what runs the command instead.
COMMANDS_RUN_ELSEWHERE = {
    "make test": ".ci/run",
    "make demo": ".ci/run builds the same virtual environment, and .ci/installs runs `longplay demo`",
    "longplay demo": ".ci/installs",
    "pip install .": ".ci/installs, from a wheel and from a git URL",
    "longplay serve model/": ".ci/installs and tests/serving",
    "longplay data movielens-small": "the test of fetching a data set, with another name and a local server",
}

# Without XLA's optimisations, ranking the held-out events takes longer than the compilation that is saved.
pytestmark = [pytest.mark.heavy, pytest.mark.reported]


def find_code_blocks(page):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token for token in tokens if token.type in ("fence", "code_block")]


def parse_commands(block):
    """Returns each command line in the `sh` code `block`, without its comment."""
    return [shlex.join(shlex.split(line, comments=True)) for line in block.content.splitlines()]


def run_shell_block(block):
    """Runs the commands of `block` in this process, and returns their standard output."""
    outputs = []
    for command in parse_commands(block):
        if command in COMMANDS_RUN_ELSEWHERE:
            continue
        program, *arguments = shlex.split(command)
        assert program == "longplay", f"{command!r} is neither a longplay command nor in COMMANDS_RUN_ELSEWHERE."
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{command!r} failed: {result.output}"
        outputs.append(result.stdout)
    return "".join(outputs)


def run_python_block(block, namespace):
    """Executes `block` with the global variables `namespace`, and returns its standard output."""
    with redirect_stdout(io.StringIO()) as output:
        exec(block.content, namespace)
    return output.getvalue()


def run_page(page):
    """Runs each code block of `page`, and returns the global variables of its Python blocks."""
    namespace = {}
    output = ""
    for block in find_code_blocks(page):
        match block.info:
            case "sh":
                output = run_shell_block(block)
            case "python":
                output = run_python_block(block, namespace)
            case "text":
                for expected_line in block.content.splitlines():
                    assert expected_line in output
            case language:
                pytest.fail(f"A code block in {page.name} has language {language!r}. Use sh, python or text.")
    return namespace


def write_readme_inputs():
    """Writes the files that the README's reader supplies. The log has only positives, so `auto` trains quickly."""
    user_count = 40
    item_count = 60
    event_count = 800
    rng = np.random.default_rng(0)
    events = pl.DataFrame(
        {
            "user_id": [f"u{user}" for user in rng.integers(user_count, size=event_count)],
            "item_id": rng.integers(item_count, size=event_count),
            "timestamp": 1_700_000_000 + 600 * np.arange(event_count),
            "reward": 1,
        }
    )
    events[:600].write_csv("events.csv")
    events[600:].write_csv("next_week.csv")
    tags = rng.choice(["news", "sport", "music"], size=item_count)
    pl.DataFrame({"item_id": np.arange(item_count), "tags": tags}).write_csv("items.csv")


def test_readme_code_blocks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_readme_inputs()
    namespace = run_page(README)
    assert namespace["model"].report["agent"] == "auto"
    assert Path("model/report.html").exists()


def test_tutorial_code_blocks_run(tmp_path, monkeypatch, shared_data):
    source_directory = shared_data.resolve() / "movielens-small"
    monkeypatch.chdir(tmp_path)
    # `longplay data` unpacks the publisher's archive, whose top-level directory is ml-latest-small.
    download_directory = Path("data/movielens-small")
    download_directory.mkdir(parents=True)
    (download_directory / "ml-latest-small").symlink_to(source_directory)

    namespace = run_page(TUTORIAL)

    # These are the figures that the tutorial's prose quotes.
    report = namespace["model"].evaluate("test.csv")
    assert report["ranking"]["knn"]["ndcg"]["mean"] == pytest.approx(0.17, abs=0.01)
    assert report["ranking"]["most liked"]["ndcg"]["mean"] == pytest.approx(0.07, abs=0.01)
    assert report["comparisons"]["most liked"]["result"] == "better"


def test_each_command_run_elsewhere_is_in_the_readme_or_tutorial():
    blocks = [*find_code_blocks(README), *find_code_blocks(TUTORIAL)]
    commands = {command for block in blocks if block.info == "sh" for command in parse_commands(block)}
    assert COMMANDS_RUN_ELSEWHERE.keys() <= commands
