"""Public logs with skips, split for the studies of response prediction. Every system gets the same events."""

import tarfile
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks.paths import get_data_directory

KUAIRAND_USER_MODULUS = 4


class ResponseSplit(NamedTuple):
    """A training log and the rows to predict.

    Attributes:
        train: The training log, in the publisher's columns.
        items_path: The publisher's items file.
        queries: The test rows without their outcomes, in the same columns.
        recent: The test period's log if rows may be predicted from the earlier test events, and otherwise None.
        peer_rows: The training rows and then `queries`, in the columns of `peers.lightgbm_counters`.
        has_pages: Whether the groups of `peer_rows` are pages. Otherwise they are users.
    """

    train: pl.DataFrame
    items_path: Path
    queries: pl.DataFrame
    recent: pl.DataFrame | None
    peer_rows: pl.DataFrame
    has_pages: bool


def _concatenate_periods(train: pl.DataFrame, test: pl.DataFrame, *, is_test_observed: bool) -> pl.DataFrame:
    training_rows = train.with_columns(is_training=True, is_observed=True)
    return pl.concat([training_rows, test.with_columns(is_training=False, is_observed=is_test_observed)])


def _explode_pages(pages: pl.DataFrame) -> pl.DataFrame:
    rows = pages.explode("article_ids_inview")
    is_clicked = pl.col("article_ids_clicked").list.contains(pl.col("article_ids_inview"))
    columns = ("user_id", "impression_id", "impression_time", "device_type")
    return rows.select(*columns, item_id="article_ids_inview", label=is_clicked.cast(pl.Int32))


def _encode_labels(column: str) -> pl.Expr:
    return pl.col(column).rank("dense")


def load_ebnerd_split() -> ResponseSplit:
    """Returns EB-NeRD's training week, and its validation week as the test period."""
    directory = get_data_directory() / "ebnerd"
    train = pl.read_parquet(directory / "train/behaviors.parquet")
    test = pl.read_parquet(directory / "validation/behaviors.parquet")
    test_rows = _explode_pages(test)
    rows = _concatenate_periods(_explode_pages(train), test_rows, is_test_observed=True)
    articles = pl.read_parquet(directory / "articles.parquet")
    peer_rows = rows.join(articles, left_on="item_id", right_on="article_id", maintain_order="left").select(
        "label",
        "is_training",
        "is_observed",
        "category",
        user="user_id",
        item="item_id",
        group="impression_id",
        time=pl.col("impression_time").dt.epoch("ms") / 1000,
        static_age=(pl.col("impression_time") - pl.col("published_time")).dt.total_seconds(),
        static_device="device_type",
        static_premium="premium",
        static_sentiment_score="sentiment_score",
        static_sentiment=_encode_labels("sentiment_label"),
        static_type=_encode_labels("article_type"),
    )
    return ResponseSplit(train, directory / "articles.parquet", test_rows.drop("label"), test, peer_rows, True)


def load_kuairand_random_split(remainder: int = 0) -> ResponseSplit:
    """Returns KuaiRand's standard log of 8-21 April, and its random exposures as the test period.

    Both have a quarter of the users: those whose id has `remainder` modulo 4.
    """
    directory = get_data_directory() / "kuairand"
    logs = []
    with tarfile.open(directory / "KuaiRand-Pure.tar.gz") as archive:
        for name in ("standard_4_08_to_4_21", "random_4_22_to_5_08"):
            log = pl.read_csv(archive.extractfile(f"KuaiRand-Pure/data/log_{name}_pure.csv").read())
            logs.append(log.filter(pl.col("user_id") % KUAIRAND_USER_MODULUS == remainder))
    train, test = logs
    items_path = directory / "video_features_basic_pure.csv"
    rows = _concatenate_periods(train, test, is_test_observed=False)
    peer_rows = rows.join(pl.read_csv(items_path), on="video_id", maintain_order="left").select(
        "is_training",
        "is_observed",
        label="is_click",
        user="user_id",
        item="video_id",
        group="user_id",
        category=pl.col("tag").str.extract(r"(\d+)").cast(pl.Int32).fill_null(0),
        time=pl.col("time_ms") / 1000,
        static_tab="tab",
        static_duration="duration_ms",
        static_upload_type=_encode_labels("upload_type"),
        static_music_type="music_type",
        static_width="server_width",
        static_height="server_height",
    )
    queries = test.select("user_id", "video_id", "time_ms", "tab", "duration_ms")
    return ResponseSplit(train, items_path, queries, None, peer_rows, False)


def load_spotify_split() -> ResponseSplit:
    """Returns the first half of each Spotify session, and the second halves as the test period."""
    directory = get_data_directory() / "spotify"
    log = pl.read_parquet(directory / "log.parquet")
    is_first_half = pl.col("session_position") <= pl.col("session_length") // 2
    train = log.filter(is_first_half)
    test = log.filter(~is_first_half)
    rows = _concatenate_periods(train, test, is_test_observed=True)
    tracks = pl.read_parquet(directory / "tracks.parquet").drop("us_popularity_estimate")  # it counts later plays
    track_features = pl.col(tracks.columns[1:]).name.prefix("static_")
    peer_rows = rows.join(tracks, on="track_id", maintain_order="left").select(
        "is_training",
        "is_observed",
        track_features,
        label=pl.col("not_skipped").cast(pl.Int32),
        user="session_id",
        item="track_id",
        group="session_id",
        category=pl.col("release_year") // 5,
        time=pl.col("date").str.to_datetime().dt.epoch("s") + pl.col("session_position").cast(pl.Float64),
        static_position="session_position",
    )
    queries = test.select("session_id", "session_position", "date", "track_id")
    return ResponseSplit(train, directory / "tracks.parquet", queries, test, peer_rows, False)
