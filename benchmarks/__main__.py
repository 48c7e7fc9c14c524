"""python -m benchmarks [NAME]... [--quick]. docs/benchmarks.md lists the names.

`speed`, the default, writes the table in that page. Each study prints its table, and saves it in benchmarks/out/.
"""

import sys
from collections.abc import Callable, Iterator

import polars as pl

from benchmarks.paths import OUTPUT_DIRECTORY
from benchmarks.speed.runner import ROW_GROUPS, run_speed_groups
from benchmarks.studies import (
    ResultRow,
    click_prediction,
    dorl_baselines,
    incremental_training,
    later_responses,
    learners,
    live_worlds,
    off_policy,
    paper_methods,
    placebos,
    public_logs,
    ranking,
    response_prediction,
    scale,
    serving,
    trivial_baselines,
    verdicts,
    worlds,
)

STUDIES: dict[str, Callable[[], Iterator[ResultRow]]] = {
    "movielens": ranking.run_movielens_study,
    "beauty": ranking.run_beauty_study,
    "ties": ranking.run_shuffled_ties_study,
    "video": ranking.run_instant_video_study,
    "clicks": click_prediction.run_click_study,
    "ebnerd": response_prediction.run_ebnerd_study,
    "ebnerd-http": response_prediction.run_ebnerd_http_study,
    "random": response_prediction.run_random_exposure_study,
    "spotify": response_prediction.run_spotify_study,
    "logs": public_logs.run_training_time_study,
    "trivial": trivial_baselines.run_trivial_baseline_study,
    "live": live_worlds.run_live_world_study,
    "sardine": later_responses.run_sardine_study,
    "responses": later_responses.run_response_world_study,
    "million": scale.run_million_items_study,
    "million-likes": scale.run_million_likes_study,
    "growth": scale.run_growth_study,
    "budgets": scale.run_budget_study,
    "from": incremental_training.run_incremental_study,
    "worlds": worlds.run_worlds_study,
    "demo": worlds.run_demo_study,
    "nulls": verdicts.run_null_study,
    "lifts": verdicts.run_lift_study,
    "placebos": placebos.run_placebo_study,
    "planted": placebos.run_planted_effect_study,
    "coverage": off_policy.run_coverage_study,
    "obp": off_policy.run_open_bandit_study,
    "coat": dorl_baselines.run_coat_study,
    "likes": dorl_baselines.run_kuairec_likes_study,
    "fatigue": dorl_baselines.run_fatigue_study,
    "a2c": learners.run_a2c_study,
    "methods": paper_methods.run_movielens_study,
    "news": paper_methods.run_news_study,
    "dqn": learners.run_dqn_study,
    "deepfm": learners.run_deepfm_study,
    "gym": learners.run_gym_study,
    "latency": serving.run_latency_study,
    "memory": serving.run_memory_study,
    "writes": serving.run_write_study,
    "kills": serving.run_kill_study,
    "drift": serving.run_drift_study,
}

# Maps a name on the command line to the groups of the speed table that it runs.
SPEED_SELECTIONS: dict[str, list[str]] = {
    "speed": list(ROW_GROUPS),
    "speed:table": [],
    **{f"speed:{group}": [group] for group in ROW_GROUPS},
}


def _validate_names(names: list[str], is_quick: bool) -> None:
    known_names = [*SPEED_SELECTIONS, *STUDIES]
    for name in names:
        if name not in known_names:
            sys.exit(f"Unknown benchmark {name!r}. Use any of: {', '.join(known_names)}.")
        if is_quick and name in STUDIES:
            sys.exit(f"--quick applies only to the speed table, got the study {name!r}. Remove one of them.")


def _run_study(name: str) -> None:
    rows = []
    for row in STUDIES[name]():
        print(name, row, file=sys.stderr, flush=True)
        rows.append(row)
    table = pl.DataFrame(rows)
    table.write_csv(OUTPUT_DIRECTORY / f"{name}.csv")
    with pl.Config(
        tbl_formatting="MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=-1,
        fmt_str_lengths=99,
    ):
        print(f"## {name}\n{table}\n", flush=True)


def main() -> None:
    """Runs the speed groups that the command line names, and then the studies."""
    is_quick = "--quick" in sys.argv
    names = [argument for argument in sys.argv[1:] if argument != "--quick"]
    if not names:
        names = ["speed"]
    _validate_names(names, is_quick)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)

    failure_count = 0
    speed_names = [name for name in names if name in SPEED_SELECTIONS]
    if speed_names:
        groups = [group for name in speed_names for group in SPEED_SELECTIONS[name]]
        unique_groups = list(dict.fromkeys(groups))
        failure_count = run_speed_groups(unique_groups, is_quick)
    for name in names:
        if name in STUDIES:
            _run_study(name)
    if failure_count:
        sys.exit(f"{failure_count} of the speed table's rows failed.")


if __name__ == "__main__":
    main()
