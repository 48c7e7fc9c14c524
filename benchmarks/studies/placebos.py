"""Measures how often the verdict is `better` on real logs in which no item can affect any user.

A placebo shuffles each clock hour's pages, with their responses, among that hour's requests. Users, times and visits
are unchanged. The shuffle is applied to the publisher's frame, and shares no code with `train`'s permutation test.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import polars as pl
from null_effect_logs import check_item_effects

import longplay
from benchmarks.paths import get_data_directory
from benchmarks.studies import ResultRow
from longplay.evaluation.long_term.leaving import analyse_leaving
from longplay.evaluation.long_term.returning import analyse_returning
from longplay.experiments.offline_run import KUAIRAND_ITEMS_FILE, KUAIRAND_LOG_FILE
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.logs.ids import Vocabulary
from longplay.logs.log import Log
from longplay.state.transition import MAX_CATALOGUE_TAGS_PER_ITEM

# The heads were developed on the seeds from 1000.
PLACEBO_COUNTS = {"ebnerd/train": 14, "ebnerd/validation": 14, "kuairand": 6, "spotify": 6}
SECONDS_PER_TRACK = 60
PLANTED_CATEGORY = "sport"
PLANTED_CORRELATION = 0.15  # between a page's share of that category and the order of assignment


class PlaceboSource(NamedTuple):
    """A real log with one row for each request."""

    requests: pl.DataFrame
    time_column: str
    shuffled_columns: list[str]
    items: pl.DataFrame
    roles: dict[str, str]


def load_source(name: str) -> PlaceboSource:
    """Loads the log that `name`, a key of `PLACEBO_COUNTS`, stands for."""
    directory = get_data_directory()
    if name == "kuairand":
        # It is sampled by item, which `train` rejects without a test, unless each user's day is named as a visit.
        requests = pl.read_csv(directory / KUAIRAND_LOG_FILE).unique(
            ["user_id", "video_id", "time_ms"], maintain_order=True
        )
        requests = requests.select(
            "user_id",
            "video_id",
            "is_click",
            timestamp=pl.from_epoch("time_ms", "ms"),
            session_id=pl.format("{}-{}", "user_id", "date"),
        )
        items = pl.read_csv(directory / KUAIRAND_ITEMS_FILE)
        return PlaceboSource(requests, "timestamp", ["video_id", "is_click"], items, {"reward": "is_click"})
    if name == "spotify":
        # It has dates and hours alone, so each session starts on its first hour and plays a track a minute.
        start = pl.col("date").str.to_datetime() + pl.duration(hours="hour_of_day")
        elapsed = pl.duration(seconds=SECONDS_PER_TRACK * pl.col("session_position"))
        requests = pl.read_parquet(directory / "spotify/log.parquet").select(
            "session_id",
            "track_id",
            reward=pl.col("not_skipped").cast(pl.Int8),
            timestamp=start.first().over("session_id") + elapsed,
        )
        items = pl.read_parquet(directory / "spotify/tracks.parquet")
        return PlaceboSource(requests, "timestamp", ["track_id", "reward"], items, {"item": "track_id"})
    requests = pl.read_parquet(directory / name / "behaviors.parquet")
    items = pl.read_parquet(directory / "ebnerd/articles.parquet")
    return PlaceboSource(requests, "impression_time", ["article_ids_inview", "article_ids_clicked"], items, {})


def shuffle_requests(source: PlaceboSource, seed: int) -> pl.DataFrame:
    """Returns the requests of `source`, with `shuffled_columns` permuted together within each clock hour by `seed`."""
    requests = source.requests.sort(source.time_column, maintain_order=True)
    sort_keys = requests.select(
        hour=pl.col(source.time_column).dt.truncate("1h"),
        draw=np.random.default_rng(seed).random(len(requests)),
    )
    source_rows = sort_keys.with_row_index().sort("hour", "draw")["index"]
    return requests.with_columns(requests.select(source.shuffled_columns)[source_rows])


def plant_effect(source: PlaceboSource, outcome: str, seed: int) -> pl.DataFrame:
    """Returns a placebo of EB-NeRD's `source` for `seed`, in which `PLANTED_CATEGORY` does change `outcome`.

    Within each hour, pages with more of it tend to go to the requests that end a session ("leaving"), or to the
    sessions that another follows within six hours ("returning").
    """
    rng = np.random.default_rng(seed)
    requests = source.requests.sort(source.time_column, maintain_order=True)
    timestamp = pl.col(source.time_column)
    requests = requests.with_columns(gap=timestamp.shift(-1).over("user_id") - timestamp)
    return_delay = pl.col("gap").last().over("session_id")
    outcomes = {
        "leaving": pl.col("session_id").is_last_distinct(),
        "returning": (return_delay < pl.duration(hours=6)).fill_null(False),
    }
    articles = source.items.filter(pl.col("category_str") == PLANTED_CATEGORY)["article_id"].to_list()
    category_share = pl.col("article_ids_inview").list.eval(pl.element().is_in(articles)).list.mean()
    sort_keys = requests.select(
        hour=timestamp.dt.truncate("1h"),
        outcome=outcomes[outcome],
        tie_break=rng.random(len(requests)),
        score=PLANTED_CORRELATION * category_share / category_share.std() + rng.normal(size=len(requests)),
    ).with_row_index()
    source_rows = sort_keys.sort("hour", "score")["index"]
    target_rows = sort_keys.sort("hour", "outcome", "tie_break")["index"]
    return requests[target_rows].drop("gap").with_columns(requests.select(source.shuffled_columns)[source_rows])


def read_placebo(source: PlaceboSource, seed: int | None) -> Log:
    """Reads the placebo of `source` for `seed`, or the real log if `seed` is None."""
    requests = source.requests if seed is None else shuffle_requests(source, seed)
    return longplay.read_log(requests, items=source.items, columns=source.roles)


def _decode_names(vocabulary: Vocabulary, indices: np.ndarray) -> list[str]:
    return vocabulary.decode(indices).to_list()


def count_claims(log: Log) -> int:
    """Returns how many items and tags the report on `log` names as ending visits or bringing users back."""
    events = log.events
    outcomes = compute_visit_outcomes(events, end_time=log.end_time, gap_seconds=60 * log.settings.visit_gap_minutes)
    is_liked = events.reward > 0
    item_tags = log.item_tags[:, :MAX_CATALOGUE_TAGS_PER_ITEM]
    decode_items = partial(_decode_names, log.items)
    decode_tags = partial(_decode_names, log.tags)
    leaving = analyse_leaving(events, outcomes, is_liked, item_tags, decode_items, decode_tags)
    returning = analyse_returning(events, outcomes, is_liked, item_tags, decode_tags)
    tag_causes = []
    if returning is not None:
        # Only a cause that is a tag has a quoted name.
        tag_causes = [cause for cause in returning["causes"] if "\u201c" in cause["name"]]
    return sum(claim["stands_out"] for claim in (*leaving["items"], *leaving["tags"], *tag_causes))


def describe_checks(checks: dict[str, Any]) -> dict[str, Any]:
    """Returns each head's gain in `checks`, whether it reached the permutation test, and whether it passed."""
    row = {}
    for head in ("stay", "return"):
        row[f"{head} gain"] = round(checks[head]["item_gain_nats"]["mean"], 5)
        row[f"{head} permuted"] = checks[head]["permutation"] is not None
        row[f"{head} matters"] = checks[head]["items_matter"]
    return row


def measure_verdict(log: Log) -> dict[str, Any]:
    """Returns `auto`'s verdict on `log`, and each head's evidence. A log that fails the item test is not trained on."""
    row: dict[str, Any] = {"verdict": "inconclusive", "lift": None, "named": count_claims(log)}
    row |= describe_checks(check_item_effects(log))
    if row["stay matters"] or row["return matters"]:
        verdict = longplay.train(log).report["verdict"]
        row["verdict"] = verdict["long_term"]
        if "lift" in verdict:
            row["lift"] = "{mean:+.1%} ({low:+.1%} to {high:+.1%})".format(**verdict["lift"])
    return row


def run_placebo_study() -> Iterator[ResultRow]:
    """Yields a row for each real log, and one for each of its placebos."""
    for name, placebo_count in PLACEBO_COUNTS.items():
        source = load_source(name)
        for seed in (None, *range(placebo_count)):
            label = "real" if seed is None else f"placebo {seed}"
            yield {"source": name, "log": label} | measure_verdict(read_placebo(source, seed))
        jax.clear_caches()


def run_planted_effect_study() -> Iterator[ResultRow]:
    """Yields whether the item test detects each planted effect, to show that it has power."""
    for name in ("ebnerd/train", "ebnerd/validation"):
        source = load_source(name)
        for outcome in ("leaving", "returning"):
            checks = check_item_effects(longplay.read_log(plant_effect(source, outcome, 0), items=source.items))
            yield {"source": name, "planted": outcome} | describe_checks(checks)
