"""Reads the items file and the users file: tags, features, text and item availability."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from longplay.arrays import Events, ItemText, get_positions_in_group, mark_group_starts
from longplay.errors import InputError
from longplay.logs.features.encoders import FeatureEncoder, fit_feature_encoders, stack_code_columns
from longplay.logs.features.text import extract_text_features, is_free_text_column
from longplay.logs.features.vectors import combine_vector_columns, is_vector_column
from longplay.logs.ids import Vocabulary, cast_to_text, is_scalar_column
from longplay.logs.io.sources import load_source_table
from longplay.logs.io.table import ReadOptions, SourceTable, format_name_list
from longplay.logs.parsing.list_columns import explode_list_entries, parse_list_column
from longplay.logs.parsing.timestamps import TimestampFormat, read_timestamp_column
from longplay.logs.schema.column_names import get_name_keys, get_standard_names, has_name_pattern, normalize_name
from longplay.logs.schema.presets import find_column_preset
from longplay.logs.schema.role_inference import is_numeric_column, parse_calendar_times
from longplay.logs.schema.roles import find_standard_column, get_id_column_names

MAX_TAGS_PER_ITEM = 256
MAX_FEATURE_COLUMNS = 256
AVAILABILITY_ROLES = ("available_from", "available_until")  # the columns of `Log.availability_windows`
_MAX_TITLE_LENGTH = 120
_MAX_ID_COLUMN_CANDIDATES = 50
_NO_IDS = pl.Series(dtype=pl.String)


class EncodedTags(NamedTuple):
    """The tags of an items file."""

    vocabulary: Vocabulary  # most frequent first
    item_tags: np.ndarray  # by item index: tag indices in ascending order, padded with 0


class SideFeatures(NamedTuple):
    """The encoded features of a side table. `codes` and `item_text` are by item or user index."""

    encoders: list[FeatureEncoder]
    codes: np.ndarray
    item_text: ItemText | None
    candidate_columns: list[str]
    used_columns: list[str]  # the candidates that yielded a feature


@dataclass(frozen=True)
class SideTable:
    """A table with one row per item or user."""

    table: SourceTable
    id_column: str
    ids: pl.Series
    tags_column: str | None = None  # set by a preset
    aggregate_columns: tuple[str, ...] = ()  # excluded from the features, because they leak future responses

    def exclude_aggregates(self, allowed_columns: Collection[str]) -> SideTable:
        """Returns a copy that excludes the columns that aggregate responses, except `allowed_columns`."""
        allowed_keys = {normalize_name(name) for name in allowed_columns}
        aggregate_columns = []
        for name in self.table.frame.columns:
            if name == self.id_column or normalize_name(name) in allowed_keys or not has_name_pattern(name, "total"):
                continue
            if is_numeric_column(self.table.frame[name]) or parse_calendar_times(self.table, name) is not None:
                aggregate_columns.append(name)
        return replace(self, aggregate_columns=tuple(aggregate_columns))

    def list_feature_columns(self, *reserved_columns: str | None) -> list[str]:
        """Returns the columns other than ids, aggregates and `reserved_columns`, sorted to ignore the file's order."""
        excluded_columns = {self.id_column, *self.aggregate_columns, *reserved_columns}
        feature_columns = [name for name in self.table.frame.columns if name not in excluded_columns]
        if len(feature_columns) > MAX_FEATURE_COLUMNS:
            raise InputError(
                f"{self.table.name} has {len(feature_columns):,} features, over the limit of {MAX_FEATURE_COLUMNS}. "
                "Remove the less important columns."
            )
        return sorted(feature_columns, key=normalize_name)

    def encode_features(
        self, vocabulary: Vocabulary, columns: list[str], timestamp_format: TimestampFormat, *, with_text: bool
    ) -> SideFeatures:
        """Fits an encoder to each informative column, and encodes the table.

        Args:
            vocabulary: The item or user ids that index the result. It must include `ids`.
            columns: The candidate feature columns.
            timestamp_format: The format for columns that contain dates.
            with_text: Whether to extract content features from free-text and vector columns.
        """
        table = self.table
        id_indices = vocabulary.encode_exact(self.ids)
        text_columns: list[str] = []
        vector_columns: list[str] = []
        if with_text:
            text_columns, vector_columns = _find_content_columns(table, columns)
        content_columns = [*text_columns, *vector_columns]
        scalar_columns = [name for name in columns if name not in content_columns]
        encoders = fit_feature_encoders(table, scalar_columns, timestamp_format, min_category_count=2)

        item_text = None
        if content_columns:
            order = np.argsort(id_indices)
            content_table = replace(
                table, frame=table.frame.select(content_columns)[order], row_numbers=table.row_numbers[order]
            )
            item_text, topic_encoders = extract_text_features(content_table, text_columns, vector_columns)
            encoders.extend(topic_encoders)
            if item_text:
                item_text = ItemText(
                    word_codes=_scatter_rows(item_text.word_codes, id_indices[order], vocabulary.size),
                    embeddings=_scatter_rows(item_text.embeddings, id_indices[order], vocabulary.size),
                )
        code_columns = [encoder.encode(table, encoder.name) for encoder in encoders]
        codes = np.zeros((vocabulary.size, len(encoders)), np.int32)
        codes[id_indices] = stack_code_columns(code_columns, len(id_indices))

        used_columns = [encoder.name for encoder in encoders]
        if item_text and item_text.word_codes.size:
            used_columns.extend(text_columns)
        used_columns.extend(vector_columns[:1])
        return SideFeatures(encoders, codes, item_text, columns, list(dict.fromkeys(used_columns)))

    def read_titles(self, items: Vocabulary) -> pl.Series | None:
        """Returns the titles aligned with `items.names`, or None if the table has no title column."""
        column = find_standard_column(self.table, "title", [self.id_column])
        if not column or not is_scalar_column(self.table.frame[column]):
            return None
        titles = self.table.read_labels(column).str.head(_MAX_TITLE_LENGTH)
        offsets = items.encode_exact(self.ids) - 1
        order = np.argsort(offsets)
        empty_titles = pl.repeat(None, items.size - 1, dtype=pl.String, eager=True)
        return empty_titles.scatter(offsets[order], titles[order])

    def find_tags_column(self, requested_column: str | None) -> str | None:
        """Returns the tags column. `requested_column` is the caller's choice: None to detect it, or "" for no tags."""
        if requested_column is None:
            return self.tags_column or find_standard_column(self.table, "tags")
        if not requested_column:
            return None
        return self.table.resolve_column(requested_column, "--column tags")

    def read_tags(self, items: Vocabulary, column: str | None) -> EncodedTags:
        """Parses the tags in `column`, by index of `items`. If `column` is None, no item has tags."""
        if column is None:
            return EncodedTags(Vocabulary(_NO_IDS), np.zeros((items.size, 1), np.int32))
        separators = " " if column.endswith("_seq") else "|;,"
        entries = explode_list_entries(parse_list_column(self.table, column, separators))
        entry_rows = entries["row"].to_numpy()
        tag_counts = np.bincount(entry_rows, minlength=len(self.ids))
        self.table.validate_cells(
            column, tag_counts > MAX_TAGS_PER_ITEM, f"has over {MAX_TAGS_PER_ITEM} tags", "Keep only its main tags."
        )
        frequencies = entries["entry"].value_counts().sort("count", "entry", descending=[True, False])
        tags = Vocabulary(frequencies["entry"].alias(""))
        item_indices = items.encode_exact(self.ids)[entry_rows]
        tag_indices = tags.encode_exact(entries["entry"])
        order = np.lexsort((tag_indices, item_indices))
        item_indices = item_indices[order]
        tag_ranks = get_positions_in_group(mark_group_starts(item_indices))
        item_tags = np.zeros((items.size, tag_counts.max(initial=1)), np.int32)
        item_tags[item_indices, tag_ranks] = tag_indices[order]
        return EncodedTags(tags, item_tags)

    def read_availability(self, items: Vocabulary, timestamp_format: TimestampFormat) -> tuple[np.ndarray, list[str]]:
        """Parses the availability columns with `timestamp_format`.

        Returns:
            The start and end time by index of `items`, in seconds since 1970 and infinite where unbounded, and the
            names of the columns that were read.
        """
        windows = create_unbounded_windows(items.size)
        used_columns = []
        item_indices = items.encode_exact(self.ids)
        for bound_index, role in enumerate(AVAILABILITY_ROLES):
            column = find_standard_column(self.table, role)
            if column:
                times, timestamp_format = read_timestamp_column(self.table, column, timestamp_format, optional=True)
                windows[item_indices, bound_index] = np.where(np.isnan(times), windows[0, bound_index], times)
                used_columns.append(column)
        if used_columns:
            is_reversed = windows[item_indices, 0] > windows[item_indices, 1]
            self.table.validate_cells(
                used_columns[-1], is_reversed, f"is before the row's {used_columns[0]}", "Correct one of the two."
            )
        return windows, used_columns

    def find_publication_column(self) -> str | None:
        """Returns the column that is named like a publication time, unless the table has `available_from`."""
        if find_standard_column(self.table, "available_from"):
            return None
        return find_standard_column(self.table, "published", [self.id_column])

    def read_publication_times(
        self, items: Vocabulary, timestamp_format: TimestampFormat
    ) -> tuple[np.ndarray, str | None]:
        """Parses the publication column with `timestamp_format`, unless the table has `available_from`.

        Returns:
            The times by index of `items`, in seconds since 1970 or NaN, and the column. The column is None if there is
            none, or if it has anything but calendar times: `published` may be a flag, and `release_date` a year.
        """
        times = np.full(items.size, np.nan)
        column = self.find_publication_column()
        if not column or parse_calendar_times(self.table, column) is None:
            return times, None
        try:
            row_times, _ = read_timestamp_column(self.table, column, timestamp_format, optional=True)
        except InputError:
            return times, None
        times[items.encode_exact(self.ids)] = row_times
        return times, column


EMPTY_SIDE_TABLE = SideTable(SourceTable(pl.DataFrame(), "", np.zeros(0, int)), "", _NO_IDS)


def create_unbounded_windows(item_count: int) -> np.ndarray:
    """Returns availability windows of shape (`item_count`, 2) for items that are always available."""
    return np.tile([-np.inf, np.inf], (item_count, 1))


def apply_publication_times(windows: np.ndarray, publication_times: np.ndarray, events: Events) -> None:
    """Starts the availability `windows` at `publication_times`, in place, except where those are NaN.

    A revision often overwrites an item's publication time, so an item is available from its first of `events` at the
    latest.
    """
    start_times = np.where(np.isnan(publication_times), -np.inf, publication_times)
    np.minimum.at(start_times, events.item, events.time)
    np.copyto(windows[:, 0], start_times, where=~np.isnan(publication_times))


def _find_content_columns(table: SourceTable, columns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the free-text columns, with titles first, and the vector columns among `columns`."""
    vector_columns = [name for name in columns if is_vector_column(table, name)]
    text_columns = [name for name in columns if name not in vector_columns and is_free_text_column(table, name)]
    text_columns.sort(key=lambda name: not get_name_keys(name) & get_standard_names("title"))
    return text_columns, vector_columns


def _scatter_rows(values: np.ndarray, row_indices: np.ndarray, row_count: int) -> np.ndarray:
    """Returns an array of `row_count` rows that has `values` at `row_indices` and zeros elsewhere."""
    scattered_values = np.zeros((row_count, values.shape[1]), values.dtype)
    scattered_values[row_indices] = values
    return scattered_values


def read_side_table(source: Any, role: str, log_column: str | None, logged_ids: Vocabulary, encoding: str) -> SideTable:
    """Reads an items or users file, and drops its repeated rows and its rows without an id.

    Args:
        source: A path or a data frame.
        role: "item" or "user".
        log_column: The name or number of the event log's column for `role`, if it has one.
        logged_ids: The event log's ids. A variant of one, such as 7.0 for 7, is converted to the log's form.
        encoding: The text encoding, or "" to detect it.
    """
    id_column_keys = get_id_column_names(role, log_column) | {"id"}
    read_options = ReadOptions(id_column_keys, known_ids=logged_ids.names, encoding=encoding)
    table = load_source_table(source, f"{role}s", read_options)
    table, tags_column = _apply_items_preset(table, role)
    if not table.row_count:
        raise InputError(f"{table.name} has no rows. Add the {role}s, or omit --{role}s.")
    id_column = _find_id_column(table, role, log_column, logged_ids)
    table = replace(table, frame=combine_vector_columns(table.frame))
    is_id_missing = table.read_labels(id_column).is_null().to_numpy()
    if is_id_missing.any():
        note = f"The {role}s file has {is_id_missing.sum():,} rows with no id, which are left out."
        table = table.filter_rows(~is_id_missing).add_notes(note)
    ids = _canonicalize_ids(table.read_labels(id_column), logged_ids)
    if ids.n_unique() < len(ids):
        canonical_frame = table.frame.with_columns(ids.alias(id_column))
        is_distinct_row = canonical_frame.select(pl.struct(pl.all()).is_first_distinct()).to_series()
        table = table.filter_rows(is_distinct_row.to_numpy())
        ids = ids.filter(is_distinct_row)
        is_conflicting = ~ids.is_first_distinct().to_numpy()
        table.validate_cells(
            id_column, is_conflicting, "already has a row, with other values", f"Keep one row for each {role}."
        )
    return SideTable(table, id_column, ids, tags_column)


def _apply_items_preset(table: SourceTable, role: str) -> tuple[SourceTable, str | None]:
    """Returns `table` and its tags column. If a preset matches, only each item's latest row of tags is kept."""
    preset = find_column_preset(table.frame.columns, "items")
    if not preset:
        return table, None
    conditions = [pl.col(table.require_column(name, role)) == value for name, value in preset.row_filter.items()]
    id_column, tags_column = (table.require_column(name, role) for name in preset.columns.values())
    time_column = table.require_column(preset.recency_column, role)
    recency_rank = pl.when(conditions).then(pl.col(time_column)).rank("ordinal", descending=True).over(id_column)
    is_latest = table.frame.select((recency_rank == 1).fill_null(False)).to_series().to_numpy()
    table = table.filter_rows(is_latest)
    return replace(table, frame=table.frame.select(id_column, tags_column)), tags_column


def _find_id_column(table: SourceTable, role: str, log_column: str | None, logged_ids: Vocabulary) -> str:
    """Returns the id column by its name, unless another candidate column matches far more of `logged_ids`."""
    if log_column and log_column.isdecimal():
        log_column = None  # a column number does not apply to another file
    id_column = table.find_column(log_column) if log_column else None
    id_column = id_column or find_standard_column(table, role) or table.find_column("id")
    match_count = _count_matching_ids(table, id_column, logged_ids) if id_column else 0
    if match_count < min(len(logged_ids.names), table.row_count) / 2:
        candidates = table.frame.columns[:_MAX_ID_COLUMN_CANDIDATES]
        if id_column:
            id_keys = get_standard_names(role) | {"id"}
            candidates = [name for name in candidates if get_name_keys(name) & id_keys]
        count_to_exceed = 2 * match_count
        for name in candidates:
            column = table.frame[name]
            if not is_scalar_column(column) or column.n_unique() <= table.row_count / 2:
                continue
            candidate_count = _count_matching_ids(table, name, logged_ids)
            if candidate_count > count_to_exceed:
                id_column = name
                count_to_exceed = candidate_count
    if not id_column:
        expected_name = log_column or f"{role}_id"
        raise InputError(
            f"{table.name} has no column of {role} ids. Its columns are {format_name_list(table.column_names)}. "
            f"Name the id column {expected_name!r}."
        )
    return id_column


def _count_matching_ids(table: SourceTable, name: str, logged_ids: Vocabulary) -> int:
    column = table.frame[name]
    if not is_scalar_column(column):
        return 0
    return int(np.count_nonzero(logged_ids.encode(cast_to_text(column).unique())))


def _canonicalize_ids(ids: pl.Series, logged_ids: Vocabulary) -> pl.Series:
    """Returns `ids` in the form that `logged_ids` uses, unless that would merge two of them."""
    canonical_ids = logged_ids.decode(logged_ids.encode(ids)).fill_null(ids)
    return canonical_ids if canonical_ids.n_unique() == ids.n_unique() else ids
