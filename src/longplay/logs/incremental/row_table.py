"""`RowTable`: a common representation of the unmerged rows of a log and of a new file."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Events
from longplay.logs.events.source_rows import SourceRows, extract_merge_columns, hash_labels
from longplay.logs.ids import CategoricalColumn, Vocabulary
from longplay.logs.log import Log

NO_EVENT_INDEX = -1


class RowTable(NamedTuple):
    """Unmerged rows. The optional columns are those of `SourceRows`."""

    user: Int[np.ndarray, " rows"]
    item: Int[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]
    reward: Float[np.ndarray, " rows"]
    context: Int[np.ndarray, "rows fields"]
    propensity: Float[np.ndarray, " rows"]
    event_index: Int[np.ndarray, " rows"]  # the row's index in the log's events, or `NO_EVENT_INDEX`
    event_type: Int[np.ndarray, " rows"] | None = None
    quantity: Float[np.ndarray, " rows"] | None = None
    position: Float[np.ndarray, " rows"] | None = None
    visit: Int[np.ndarray, " rows"] | None = None
    request: Int[np.ndarray, " rows"] | None = None
    device: Int[np.ndarray, " rows"] | None = None
    is_anonymous: Bool[np.ndarray, " rows"] | None = None

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.user)

    def take(self, rows: np.ndarray | slice) -> RowTable:
        """Returns the table of `rows`."""
        return RowTable._make(None if column is None else column[rows] for column in self)

    def get_present_columns(self, *names: str) -> dict[str, np.ndarray]:
        """Returns the columns among `names` that are not None, by name."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def add_source_columns(self, source_rows: SourceRows, type_names: Vocabulary) -> RowTable:
        """Returns a copy with the optional columns in `source_rows`, whose event types are encoded by `type_names`."""
        columns = {name: column for name, column in source_rows.items() if name in self._field_defaults}
        if "types" in source_rows:
            columns["event_type"] = source_rows["types"].reencode_with(type_names).indices
        return self._replace(**columns)

    def to_source_rows(self, type_names: Vocabulary, is_event: Bool[np.ndarray, " rows"], events: Events) -> SourceRows:
        """Returns the columns to store with `events`, the rows that `is_event` marks. `type_names` decodes types."""
        source_rows = extract_merge_columns(self.to_events(), is_event, events)
        for name in ("quantity", "position", "visit", "request", "device", "is_anonymous"):
            column = getattr(self, name)
            if column is not None:
                source_rows[name] = column
        if self.event_type is not None:
            source_rows["types"] = CategoricalColumn(type_names, self.event_type)
        return source_rows

    def to_events(self) -> Events:
        """Returns the rows as events without visit or page boundaries."""
        is_visit_start = np.zeros(self.row_count, bool)
        is_same_page = np.zeros(self.row_count, bool)
        return Events(self.user, self.item, self.reward, self.time, is_visit_start, is_same_page, self.context)


def concatenate_row_tables(first: RowTable, second: RowTable) -> RowTable:
    """Returns the rows of `first` and then `second`. A column that one of them lacks is filled with NaN or 0."""
    columns: list[np.ndarray | None] = []
    for first_column, second_column in zip(first, second, strict=True):
        present_column = second_column if first_column is None else first_column
        if present_column is None:
            columns.append(None)
            continue
        fill_value = np.nan if present_column.dtype.kind == "f" else 0
        if first_column is None:
            first_column = np.full(first.row_count, fill_value, present_column.dtype)
        if second_column is None:
            second_column = np.full(second.row_count, fill_value, present_column.dtype)
        columns.append(np.concatenate([first_column, second_column]))
    return RowTable._make(columns)


def _build_row_table(events: Events, propensity: np.ndarray | None, event_index: np.ndarray) -> RowTable:
    if propensity is None:
        propensity = np.full(events.row_count, np.nan, np.float32)
    return RowTable(events.user, events.item, events.time, events.reward, events.context, propensity, event_index)


def _approximate_source_rows(log: Log, rows: RowTable) -> RowTable:
    """Approximates the unmerged rows of a `log` without source rows, from its events `rows`.

    Each user's last visit and request get their stored labels. If the log has response rows, each positive event is
    split into an impression and a response.
    """
    events = log.events
    for role, labels in log.parser_state.last_event_labels.items():
        is_group_start = events.is_visit_start if role == "visit" else ~events.is_same_page
        group_indices = np.cumsum(is_group_start)
        is_in_last_group = np.isin(group_indices, group_indices[events.get_last_event_mask()])
        hashes = np.zeros(events.row_count, np.uint64)
        hashes[is_in_last_group] = hash_labels(labels.decode_rows(events.user[is_in_last_group]))
        rows = rows._replace(**{role: hashes})
    if not (log.parser_state.reward_rule.has_response_rows and log.has_timestamps):
        return rows
    repeat_counts = np.where(rows.reward > 0, 2, 1)
    repeated_indices = np.repeat(np.arange(rows.row_count), repeat_counts)
    is_response = np.diff(repeated_indices, prepend=-1) == 0
    rows = rows.take(repeated_indices)
    rows.reward[~is_response] = np.minimum(rows.reward[~is_response], 0)
    rows.event_index[is_response] = NO_EVENT_INDEX
    return rows


def get_event_type_vocabulary(log: Log) -> Vocabulary:
    """Returns the event types in the source rows of `log`, or an empty vocabulary."""
    event_types = (log.source_rows or {}).get("types")
    if event_types:
        return event_types.vocabulary
    return Vocabulary(log.items.names.clear())


def select_source_rows(log: Log, is_kept_user: Bool[np.ndarray, " users"]) -> SourceRows | None:
    """Returns the source rows of `log` for the user indices that `is_kept_user` marks."""
    if not log.source_rows:
        return log.source_rows
    type_names = get_event_type_vocabulary(log)
    rows = restore_row_table(log, type_names)
    rows = rows.take(is_kept_user[rows.user])
    if not rows.row_count:
        return None
    events = log.events.take(is_kept_user[log.events.user])
    return rows.to_source_rows(type_names, rows.event_index >= 0, events)


def restore_row_table(log: Log, type_names: Vocabulary) -> RowTable:
    """Returns the unmerged rows of `log`, in event order. `type_names` must include its event types."""
    propensity = log.impressions.propensity if log.impressions else None
    rows = _build_row_table(log.events, propensity, np.arange(log.events.row_count))
    source_rows = log.source_rows
    if source_rows is None:
        return _approximate_source_rows(log, rows)
    if "is_event" in source_rows:
        merged_events = source_rows["merged"]
        merged_rows = _build_row_table(merged_events, None, np.full(merged_events.row_count, NO_EVENT_INDEX))
        rows = concatenate_row_tables(rows, merged_rows)
        original_indices = np.argsort(~source_rows["is_event"], kind="stable")
        rows = rows.take(np.argsort(original_indices))
        rows = rows._replace(reward=source_rows["reward"])
    return rows.add_source_columns(source_rows, type_names)
