"""Times `train` on each public log with no option but its items file, and the report's share of that time."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.paths import get_data_directory
from benchmarks.processes import build_script_command, measure_command
from benchmarks.studies import ResultRow
from longplay.experiments.offline_run import KUAIRAND_ITEMS_FILE, KUAIRAND_LOG_FILE

ITEMS_FILE_BY_LOG_FILE = {
    "open-bandit/bts_all.csv.gz": "open-bandit/item_context.csv",
    "coat/train.ascii": "coat/user_item_features/item_features.ascii",
    "retailrocket/sample.tsv": None,
    KUAIRAND_LOG_FILE: KUAIRAND_ITEMS_FILE,
    "movielens-small/ratings.csv": "movielens-small/movies.csv",
    "kuairec/watch_ratio_sample.csv.gz": "kuairec/item_categories.csv",
    "open-bandit/random_all.csv.gz": "open-bandit/item_context.csv",
    "coat/test.ascii": "coat/user_item_features/item_features.ascii",
    "amazon/instant_video.csv.gz": None,
    "amazon/beauty.csv.gz": "amazon/beauty_items.csv.gz",
    "amazon/automotive.csv.gz": None,
    "retailrocket/sessions.csv.gz": None,
}


def run_training_time_study() -> Iterator[ResultRow]:
    """Yields each log's selected agent, training time, peak memory and the report's share of the time."""
    data_directory = get_data_directory()
    for log_file, items_file in ITEMS_FILE_BY_LOG_FILE.items():
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            seconds_path = directory / "seconds"
            command = build_script_command("scripts/report_timing.py")
            command += [seconds_path, "train", data_directory / log_file, "--out", directory]
            if items_file:
                command += ["--items", data_directory / items_file]
            usage = measure_command(command, directory / "compiled")
            report = json.loads((directory / "report.json").read_text())
            report_seconds = float(seconds_path.read_text())
        yield {
            "log": log_file,
            "chosen": report["chosen"],
            "s": usage.seconds,
            "MB": usage.megabytes,
            "report": round(report_seconds / usage.seconds, 2),
        }
