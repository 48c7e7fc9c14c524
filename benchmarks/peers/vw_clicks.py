"""Predicts KuaiRand's clicks with Vowpal Wabbit's contextual bandit, on the user, video, tab and duration."""

import json
import sys
import time
from pathlib import Path

import polars as pl
from vowpalwabbit import Workspace

DURATION_BUCKET = pl.col("duration_ms").log1p().mul(3).cast(int)
FEATURES = pl.format("|u u{} |t t{} |v v{} |d d{}", "user_id", "tab", "video_id", DURATION_BUCKET)
# The log has only the shown video and no propensities, so each example has one action, with probability 1.
LABEL = pl.format("0:{}:1 ", -pl.col("is_click"))


def _run_vowpal_wabbit(directory: Path, frame: pl.DataFrame, example: pl.Expr, *arguments: object) -> None:
    """Passes the examples through a file, which is much faster than passing them from Python."""
    examples_path = directory / "examples"
    frame.select(example).write_csv(examples_path, include_header=False, quote_style="never", line_terminator="\n\n")
    all_arguments = ["--quiet", "--cb_adf", "--rank_all", "--data", examples_path, *arguments]
    workspace = Workspace(arg_list=[str(argument) for argument in all_arguments])
    workspace.finish()


def main() -> None:
    """The options are `learning_rate` and `interactions`, which is pairs of namespaces separated by spaces."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    events = pl.read_csv(directory / "train.csv")
    queries = pl.read_csv(directory / "queries.csv")
    model_path = directory / "model"
    predictions_path = directory / "predictions"
    training_arguments = ["-l", options["learning_rate"], "-b", 20, "-f", model_path]
    for namespaces in options["interactions"].split():
        training_arguments += ["--quadratic", namespaces]

    start_time = time.monotonic()
    _run_vowpal_wabbit(directory, events.sort("time_ms"), LABEL + FEATURES, *training_arguments)
    seconds = time.monotonic() - start_time
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))

    _run_vowpal_wabbit(directory, queries, FEATURES, "--testonly", "-i", model_path, "--predictions", predictions_path)
    costs = [float(prediction.removeprefix("0:")) for prediction in predictions_path.read_text().split()]
    pl.DataFrame({"predicted": -pl.Series(costs)}).write_csv(directory / "output.csv")


if __name__ == "__main__":
    main()
