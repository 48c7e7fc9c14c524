"""The commands that run experiments: `simulate`, `reproduce` and `demo`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longplay.cli import experiment_output, options, output, reports
from longplay.errors import InputError
from longplay.runtime.progress import enable_progress

ResultsDirectoryOption = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Save the results in this directory.")
]


def simulate_agents(
    world: Annotated[str, Argument(help="A world's name, such as coat, fatigue or news, a .py file, or gym:ID.")],
    agents: Annotated[list[str], Option("--agent", metavar="NAME", help="An agent's name, or a .py file. Repeatable.")],
    data_directory: options.DataDirectoryOption = None,
    mode: Annotated[str, Option(help="The simulation mode: no-repeats, repeats or no-leaving.")] = "no-repeats",
    protocol: Annotated[str, Option(help="The training protocol: log-only or rule-given.")] = "log-only",
    seeds: Annotated[int, Option(min=1, help="The number of seeds for which each agent is trained and evaluated.")] = 5,
    settings: options.SettingsOption = None,
    output_directory: ResultsDirectoryOption = None,
    ray: options.RayOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Train agents on a world's files, and compare them in that world."""
    from longplay.cli import result_files
    from longplay.experiments.simulate import simulate

    if output_directory:
        result_files.validate_results_directory(output_directory)
    rows = simulate(
        world,
        agents,
        data=data_directory,
        mode=mode,
        protocol=protocol,
        seeds=seeds,
        settings=options.parse_settings(settings),
        ray=ray,
        progress=True,
    )
    if as_json:
        output.print_json(rows)
    else:
        experiment_output.print_result_rows(f"Mode {rows[0]['mode']}", rows)
    if output_directory:
        result_files.write_results(output_directory, rows, {"simulation": rows})


def reproduce_experiments(
    paper: Annotated[str, Argument(help="The paper: dorl, drn, idqn or drrm.")],
    data_directory: options.DataDirectoryOption = None,
    quick: Annotated[
        bool, Option("--quick", help="Run a smoke test: one seed, few agents and a tenth of the training.")
    ] = False,
    seeds: Annotated[int | None, Option(min=1, help="The number of seeds for each experiment. Default: 5.")] = None,
    output_directory: ResultsDirectoryOption = None,
    ray: options.RayOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Reproduce a paper's experiments. --out saves tables and charts, and lets an interrupted run resume."""
    from longplay.cli import result_files
    from longplay.experiments.charts import has_chart_libraries
    from longplay.experiments.reproduce import render_paper_charts, reproduce_paper

    if output_directory:
        result_files.validate_results_directory(output_directory)
    results = reproduce_paper(
        paper, data_directory, quick=quick, seeds=seeds, output_directory=output_directory, ray=ray, progress=True
    )
    if as_json:
        output.print_json(results)
    else:
        experiment_output.print_reproduction(results)
    if not output_directory:
        return

    result_files.write_results(output_directory, results, results["tables"])
    if has_chart_libraries():
        result_files.write_charts(output_directory, render_paper_charts(results))
    else:
        # This goes to standard error, so that the output of --json stays valid.
        print(
            f"Saved the tables in {output_directory}. The charts need Altair and vl-convert: install "
            "longplay[charts] and run the same command again, which reuses the saved runs.",
            file=sys.stderr,
        )


def run_demo_command(
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Save the log and the model in this new directory.")
    ] = None,
    seed: options.SeedOption = 0,
    live: Annotated[bool, Option("--live", help="Instead, run a server that learns from simulated users.")] = False,
    port: options.PortOption = 8000,
) -> None:
    """Train on a generated log, and compare planner with myopic on simulated users."""
    if live:
        if output_directory:
            raise InputError(f"--live saves no files, got --out {output_directory}. Omit --out.")
        from longplay.experiments.demo.live import run_live_demo

        run_live_demo(port, seed)
        return
    from longplay.experiments.demo.offline import run_demo

    with enable_progress():
        result = run_demo(output_directory, seed)
    reports.print_training_report(result.model.report)
    experiment_output.print_demo_results(result)
