"""The `Log`: integer-encoded events, their id vocabularies, and the state needed to parse new events."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
import polars as pl

from longplay.arrays import SECONDS_PER_DAY, Events, FeatureField, Impressions, ItemText
from longplay.logs.capabilities import get_log_capabilities, infer_log_feedback_type
from longplay.logs.events.outliers import RATIO_PER_OUTLIER, find_reward_limit
from longplay.logs.events.source_rows import SourceRows
from longplay.logs.features.encoders import BinEncoder, FeatureEncoder
from longplay.logs.ids import CategoricalColumn, Vocabulary
from longplay.logs.parsing.rewards import RewardRule
from longplay.logs.parsing.timestamps import TimestampFormat
from longplay.report.page import render_template
from longplay.report.types import LogSummary, TimeSpan
from longplay.settings import Settings

# Seconds since 1970 within the years that `datetime` can represent.
_MIN_DATETIME_SECONDS = -6.2e10
_MAX_DATETIME_SECONDS = 2.5e11


@dataclass(frozen=True, eq=False)
class ParserState:
    """The state needed to parse new events in the same way as a log, and to append them to it."""

    roles: dict[str, str]  # the column name of each role, except the roles in `reward_rule`
    reward_rule: RewardRule
    timestamp_format: TimestampFormat
    context_encoders: tuple[FeatureEncoder, ...]
    position_encoder: BinEncoder | None  # None unless the surface is a page
    # By role (visit, request): the labels of the first and last event of each user index.
    first_event_labels: dict[str, CategoricalColumn]
    last_event_labels: dict[str, CategoricalColumn]
    # By column name (and "position"): each event's raw value, so that another log's encoders can encode it.
    context_values: dict[str, CategoricalColumn]
    item_encoders: tuple[FeatureEncoder, ...] = ()  # for items that are added later; empty in format version 1
    user_encoders: tuple[FeatureEncoder, ...] = ()  # for users that are added later; empty in format versions 1 to 3


@dataclass(frozen=True)
class IngestionStats:
    """The counts, feature names and diagnostic notes from reading a log."""

    row_count: int  # including dropped rows
    user_count: int
    item_count: int
    dropped_counts: dict[str, int]  # by drop reason
    item_feature_names: tuple[str, ...]
    user_feature_names: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """An event log with the features of its users and items, as returned by `read_log`."""

    # Row 0 of each array that is indexed by user or item represents an unknown user or item.
    settings: Settings
    columns: dict[str, str | tuple[str, ...]]
    events: Events
    end_time: float
    users: Vocabulary
    items: Vocabulary
    tags: Vocabulary
    item_tags: np.ndarray
    item_codes: np.ndarray
    item_fields: tuple[FeatureField, ...]
    user_codes: np.ndarray
    user_fields: tuple[FeatureField, ...]
    context_fields: tuple[FeatureField, ...]
    default_context: np.ndarray
    availability_windows: np.ndarray
    parser_state: ParserState
    ingestion_stats: IngestionStats
    impressions: Impressions | None = None
    item_text: ItemText | None = None
    item_titles: pl.Series | None = None  # element i is the title of item index i + 1
    source_rows: SourceRows | None = None  # None in format versions 1 to 4, and after a server's refit
    is_appended: np.ndarray | None = None  # marks the events that were appended after the first read
    user_histories: np.ndarray | None = None  # by user index: the items chosen before the log, latest first, or 0

    @property
    def has_timestamps(self) -> bool:
        """Whether the log has a time column."""
        return "time" in self.columns

    def get_appended_mask(self) -> np.ndarray:
        """Returns a mask of the events that were appended after the first read."""
        if self.is_appended is None:
            return np.zeros(self.events.row_count, bool)
        return self.is_appended

    @cached_property
    def _reward_limit(self) -> float:
        max_magnitude = float(np.abs(self.events.reward).max())
        return max(max_magnitude, self.parser_state.reward_rule.get_min_clip_limit(self.settings))

    @property
    def reward_outlier_threshold(self) -> float:
        """The magnitude above which the reward of a single new event is an outlier."""
        return RATIO_PER_OUTLIER * self._reward_limit

    def clip_rewards(self, rewards: np.ndarray, clipped_before: Sequence[float] = ()) -> np.ndarray:
        """Returns `rewards`, clipping those that are outliers in the union of `rewards` and the log's rewards.

        Args:
            rewards: The rewards of new events.
            clipped_before: The original values of the rewards that are already clipped in the log.
        """
        if np.abs(rewards).max(initial=0) <= self.reward_outlier_threshold:
            return rewards
        all_rewards = np.concatenate([self.events.reward, rewards, clipped_before])
        limit = find_reward_limit(all_rewards, self._reward_limit)
        return rewards.clip(-limit, limit)

    def summary(self) -> LogSummary:
        """Returns a JSON-serialisable description of how the log was read. It contains no user id.

        The method takes no parameters. The dictionary has these keys:

        - `events`: the number of rows read, including dropped rows.
        - `users`, `items`: the numbers of distinct users and items in the event log.
        - `columns`: the column name, or list of names, of each role.
        - `kept`: the number of events after dropping and merging rows.
        - `dropped`: the number of dropped or merged rows, by reason.
        - `visits`: the number of visits.
        - `skip_share`: the fraction of events with a reward of 0 or less.
        - `mean_reward`: the mean reward per event.
        - `time`: `start` and `end` in ISO 8601 and the duration in `days`, or `None` without a time column.
        - `catalogue`: the number of items, including those that occur only in the items file.
        - `tags`: the number of distinct tags.
        - `features`: the names of the `item`, `user` and `context` features in use.
        - `rows`: `"chosen"` if the log has only the items that users chose, otherwise `"shown"`.
        - `supports`: for `next_item`, `within_visits`, `returns` and `off_policy`, whether the log is sufficient
          (`supported`) and, if not, why (`reason`).
        - `notes`: messages about the assumptions made in reading, and about suspicious data.
        """
        events = self.events
        stats = self.ingestion_stats
        feedback_type, _, _ = infer_log_feedback_type(self)
        context_encoders = list(self.parser_state.context_encoders)
        if self.parser_state.position_encoder:
            context_encoders.append(self.parser_state.position_encoder)
        return {
            "events": stats.row_count,
            "users": stats.user_count,
            "items": stats.item_count,
            "columns": {role: names if isinstance(names, str) else list(names) for role, names in self.columns.items()},
            "kept": events.row_count,
            "dropped": dict(stats.dropped_counts),
            "visits": int(events.is_visit_start.sum()),
            "skip_share": float((events.reward <= 0).mean()),
            "mean_reward": float(events.reward.mean(dtype=np.float64)),
            "time": self._summarize_time_range() if self.has_timestamps else None,
            "catalogue": self.items.size - 1,
            "tags": self.tags.size - 1,
            "features": {
                "item": list(stats.item_feature_names),
                "user": list(stats.user_feature_names),
                "context": [encoder.name for encoder in context_encoders],
            },
            "rows": "chosen" if feedback_type == "choice" else "shown",
            "supports": get_log_capabilities(self),
            "notes": list(stats.notes),
        }

    def _summarize_time_range(self) -> TimeSpan:
        start_time = float(self.events.time.min())
        return {
            "start": format_timestamp(start_time),
            "end": format_timestamp(self.end_time),
            "days": (self.end_time - start_time) / SECONDS_PER_DAY,
        }

    def _repr_html_(self) -> str:
        return render_template("summary.html", log=self.summary())

    def __repr__(self) -> str:
        stats = self.ingestion_stats
        return f"Log({self.events.row_count:,} events, {stats.user_count:,} users, {stats.item_count:,} items)"


def format_timestamp(seconds: float) -> str:
    """Formats `seconds` since 1970 as ISO 8601, clipped to the years that `datetime` can represent."""
    clipped_seconds = min(max(seconds, _MIN_DATETIME_SECONDS), _MAX_DATETIME_SECONDS)
    timestamp = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=clipped_seconds)
    return timestamp.isoformat(timespec="seconds")
