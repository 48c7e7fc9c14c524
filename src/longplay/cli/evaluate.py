"""The `evaluate` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longplay.cli import options, output, reports
from longplay.runtime.progress import enable_progress


def evaluate_model(
    model_directory: options.ModelArgument,
    log_source: options.LogArgument,
    k: Annotated[int, Option("-k", min=1, help="The length of each list.")] = 10,
    baseline_paths: Annotated[
        list[Path] | None,
        Option(
            "--against",
            metavar="PATH",
            help="A baseline: another model directory, or a file of another system's lists. Repeatable.",
        ),
    ] = None,
    query: options.QueryOption = None,
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Write report.html and report.json to this directory.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Evaluate a model on the events of a log that it was not trained on, and compare it with baselines."""
    from longplay.model.model import load
    from longplay.model.storage import model_file

    if output_directory:
        model_file.check_destination(output_directory, for_model=False)
    with enable_progress():
        report = load(model_directory).evaluate(log_source, k, against=baseline_paths, query=query)
    if as_json:
        output.print_json(report)
    else:
        reports.print_evaluation(report)
    if output_directory:
        model_file.write_model_directory(output_directory, None, report)
