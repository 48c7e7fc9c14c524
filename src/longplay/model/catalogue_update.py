"""Applies catalogue changes to a trained model: added, modified and withdrawn items.

Until the next refit, a new item has the mean parameters of the trained items whose tags and features are most similar.
Parameters that cannot be averaged come from its proxy: the one among those items with the median event count.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
import polars as pl
from jaxtyping import Float, Int

from longplay.agents.base import Agent
from longplay.arrays import to_epoch_minutes
from longplay.errors import InputError
from longplay.logs.features.side_tables import create_unbounded_windows
from longplay.logs.ids import Vocabulary
from longplay.logs.io.table import build_single_cell_table
from longplay.logs.log import Log
from longplay.logs.schema.column_names import normalize_name
from longplay.model.model import Model
from longplay.state.eligibility import EXCLUDED
from longplay.state.reindex import RowAverages, reindex_axis
from longplay.state.transition import compute_topic_shares, select_similarity_fields
from longplay.state.types import Catalogue

# The rows that are first reserved for new items. The count doubles when they run out, since each size is compiled.
RESERVED_ROW_COUNT = 256
MAX_COMPARED_ITEMS = 20_000
SIMILAR_ITEM_COUNT = 15
MAX_UNCERTAIN_EVENT_COUNT = 50


class ItemUpdate(NamedTuple):
    """A change to one item. A field that is None keeps the model's value. Times are in seconds since 1970."""

    id: str
    added: float
    tags: list[str] | None = None
    features: dict[str, Any] | None = None
    available_from: float | None = None
    available_until: float | None = None
    withdrawn: float | None = None  # the time of withdrawal


class UpdatedCatalogue(NamedTuple):
    """A model with item updates applied, and the availability of its items."""

    model: Model  # its catalogue has reserved rows after the items of its log
    source_item_indices: Int[np.ndarray, " items"]  # a trained item's index, or a new item's proxy
    availability_windows: Float[np.ndarray, "items 2"]  # in wall-clock time, even if the log has no timestamps
    time_limited_items: Int[np.ndarray, " n"]  # the items that are not available at all times
    uncertain_items: Int[np.ndarray, " n"]  # the updated items with few training events, which exploration favours

    def exclude_unavailable_items(
        self, eligibility: Int[np.ndarray, "n items"], times: Float[np.ndarray, " n"]
    ) -> None:
        """Excludes from `eligibility`, in place, the reserved rows and the items that are unavailable at `times`."""
        eligibility[:, self.model.log.items.size :] = EXCLUDED
        if len(self.time_limited_items):
            available_from, available_until = self.availability_windows[self.time_limited_items].T
            is_available = (available_from <= times[:, None]) & (times[:, None] < available_until)
            eligibility[:, self.time_limited_items] *= is_available


def encode_item_features(log: Log, features: dict[str, Any]) -> dict[int, int]:
    """Returns the code of each of `features` that `log` has an encoder for, by its column in `log.item_codes`."""
    values_by_name = {normalize_name(name): value for name, value in features.items()}
    codes = {}
    for column, encoder in enumerate(log.parser_state.item_encoders):
        value = values_by_name.get(normalize_name(encoder.name))
        if value is not None:
            table = build_single_cell_table(encoder.name, value)
            codes[column] = int(encoder.encode(table, encoder.name)[0])
    return codes


def _pad_rows(table: np.ndarray, row_count: int) -> np.ndarray:
    return np.pad(table, ((0, row_count - len(table)), (0, 0)))


def _count_reserved_rows(new_item_count: int) -> int:
    doubling_count = (max(new_item_count - 1, 0) // RESERVED_ROW_COUNT).bit_length()
    return RESERVED_ROW_COUNT << doubling_count


class CatalogueUpdater:
    """Applies item updates to `model`, and caches similar items and feature codes between calls."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.event_counts = np.bincount(model.log.events.item, minlength=model.log.items.size)
        shown_items = np.flatnonzero(self.event_counts[1:]) + 1
        if not len(shown_items):  # every user has been deleted
            shown_items = np.arange(1, len(self.event_counts))
        shown_items = shown_items[np.argsort(self.event_counts[shown_items], kind="stable")]
        self._compared_items = shown_items[:: len(shown_items) // MAX_COMPARED_ITEMS + 1]
        self._get_similar_items = cache(self._find_similar_items)
        self._get_feature_codes = cache(self._encode_features)

    def _find_similar_items(self, tags: tuple[int, ...], feature_codes: tuple[int, ...]) -> Int[np.ndarray, " similar"]:
        """Returns `SIMILAR_ITEM_COUNT` evenly spaced quantiles, by event count, of the most similar trained items."""
        candidate_tags = self.model.log.item_tags[self._compared_items]
        candidate_codes = self.model.log.item_codes[self._compared_items]
        codes = np.array(feature_codes, int)
        shared_tag_counts = np.isin(candidate_tags, tags).sum(axis=1)
        other_tag_counts = (candidate_tags > 0).sum(axis=1) - shared_tag_counts
        shared_code_counts = ((candidate_codes == codes) & (codes > 0)).sum(axis=1)
        similarities = 2 * shared_tag_counts - other_tag_counts / 2 + shared_code_counts
        # The threshold admits a few nearly as similar items, but none that shares a whole tag fewer.
        threshold = max(np.sort(similarities)[-SIMILAR_ITEM_COUNT:][0], similarities.max() - 1.5)
        similar_items = self._compared_items[similarities >= threshold]
        quantiles = (np.arange(SIMILAR_ITEM_COUNT) + 0.5) / SIMILAR_ITEM_COUNT
        return similar_items[(quantiles * len(similar_items)).astype(int)]

    def extend_agent(self, log: Log, row_count: int) -> tuple[Agent, Int[np.ndarray, " row_count"]]:
        """Extends the model's agent with the new items of `log`, and with reserved rows up to `row_count`.

        Returns:
            The agent, and each row's source: a trained item's index, a new item's proxy, or 0 if it is reserved.
        """
        trained_catalogue = self.model.catalogue
        new_items = np.arange(trained_catalogue.n_items, log.items.size)
        similar_items = np.zeros((len(new_items), SIMILAR_ITEM_COUNT), int)
        for row, item in enumerate(new_items):
            tags = log.item_tags[item]
            known_tags = tags[(tags > 0) & (tags < trained_catalogue.n_tags)]
            similar_items[row] = self._get_similar_items(tuple(known_tags), tuple(log.item_codes[item]))
        source_items = np.pad(np.arange(trained_catalogue.n_items), (0, row_count - trained_catalogue.n_items))
        source_items[new_items] = similar_items[:, SIMILAR_ITEM_COUNT // 2]
        agent = reindex_axis(self.model.agent, "items", source_items, RowAverages(new_items, similar_items))
        return agent, source_items

    def _encode_features(self, *features: tuple[str, Any]) -> dict[int, int]:
        try:
            return encode_item_features(self.model.log, dict(features))
        except InputError:  # they were validated against an earlier model, which may have had other encoders
            return {}

    def _update_log(self, updates: Sequence[ItemUpdate]) -> tuple[Log, Int[np.ndarray, " updates"]]:
        """Returns the model's log with `updates` applied, and the item index of each update."""
        log = self.model.log
        if not updates:
            return log, np.zeros(0, int)

        item_ids = pl.Series("", [update.id for update in updates], pl.String)
        # A new item's index must not change with later updates, so the ids are appended in the order of `updates`.
        trained_indices = log.items.encode(item_ids)
        items = Vocabulary(pl.concat([log.items.names, item_ids.filter(trained_indices == 0)]))
        item_indices = np.where(trained_indices > 0, trained_indices, items.encode_exact(item_ids))

        tag_lists = [update.tags for update in updates if update.tags]
        tag_names = pl.Series("", list(chain.from_iterable(tag_lists)), pl.String).unique(maintain_order=True)
        new_tag_names = tag_names.filter(log.tags.encode_exact(tag_names) == 0)
        tags = Vocabulary(pl.concat([log.tags.names, new_tag_names]))
        index_by_tag = dict(zip(tag_names, tags.encode_exact(tag_names).tolist(), strict=True))

        tag_column_count = max([log.item_tags.shape[1], *map(len, tag_lists)])
        item_tags = np.pad(log.item_tags, ((0, 0), (0, tag_column_count - log.item_tags.shape[1])))
        item_tags = _pad_rows(item_tags, items.size)
        item_codes = _pad_rows(log.item_codes, items.size)
        windows = np.vstack([log.availability_windows, create_unbounded_windows(items.size - log.items.size)])

        for item, update in zip(item_indices, updates, strict=True):
            if update.tags is not None:
                tag_indices = sorted({index_by_tag[tag] for tag in update.tags})
                item_tags[item] = tag_indices + [0] * (tag_column_count - len(tag_indices))
            features = update.features or {}
            for column, code in self._get_feature_codes(*features.items()).items():
                item_codes[item, column] = code
            if update.available_from is not None:
                windows[item, 0] = update.available_from
            if update.available_until is not None:
                windows[item, 1] = update.available_until
        log = replace(
            log, items=items, tags=tags, item_tags=item_tags, item_codes=item_codes, availability_windows=windows
        )
        return log, item_indices

    def build_catalogue(self, log: Log, row_count: int) -> Catalogue:
        """Returns the model's catalogue with the items and users of `log`, and reserved rows up to `row_count`."""
        trained_catalogue = self.model.catalogue
        tags = np.where(log.item_tags < trained_catalogue.n_tags, log.item_tags, 0)
        tags = _pad_rows(tags[:, : trained_catalogue.tags.shape[1]], row_count)
        item_codes = _pad_rows(log.item_codes, row_count)
        arrays = {
            "tags": tags,
            "topics": compute_topic_shares(tags, trained_catalogue.topics.shape[1]),
            "item_codes": item_codes,
            "similarity_codes": item_codes[:, select_similarity_fields(trained_catalogue.item_fields)],
            "user_codes": log.user_codes,
            "user_histories": log.user_histories,
        }
        if trained_catalogue.item_appeals is not None:
            arrays["item_appeals"] = np.pad(trained_catalogue.item_appeals, (0, row_count - trained_catalogue.n_items))
        item_states = reindex_axis(trained_catalogue.item_states, "items", np.arange(row_count))  # new rows are empty
        return replace(trained_catalogue, item_states=item_states, **jax.device_put(arrays))

    def apply_updates(self, updates: Sequence[ItemUpdate], extra_item_count: int = 0) -> UpdatedCatalogue:
        """Returns the model with `updates` applied.

        Args:
            updates: All updates since training, in the order of their addition, which fixes each new item's index.
            extra_item_count: The catalogue gets the size that it would have with this many more new items.
        """
        model = self.model
        log, updated_items = self._update_log(updates)
        trained_count = model.catalogue.n_items
        row_count = trained_count + _count_reserved_rows(log.items.size - trained_count + extra_item_count)
        agent, source_items = self.extend_agent(log, row_count)
        catalogue = self.build_catalogue(log, row_count)
        catalogue = replace(catalogue, listed_row_count=jax.device_put(np.int32(log.items.size)))

        windows = _pad_rows(log.availability_windows, row_count)
        release_minutes = np.zeros(row_count, np.int32)
        if log.has_timestamps:
            rules = model.rules._replace(availability_periods=windows.copy())
            release_times = np.array([update.available_from or update.added for update in updates])
            release_minutes[updated_items] = to_epoch_minutes(release_times)
        else:
            rules = model.rules._replace(availability_periods=model.rules.availability_periods[source_items])
        is_withdrawn = np.array([update.withdrawn is not None for update in updates], bool)
        windows[updated_items[is_withdrawn]] = 0
        time_limited_items = np.flatnonzero(np.isfinite(windows[: log.items.size]).any(axis=1))

        agent = agent.reset_new_items(np.arange(row_count) >= trained_count, release_minutes)
        updated_model = replace(model, log=log, catalogue=catalogue, rules=rules, agent=agent)
        trained_event_counts = np.pad(self.event_counts, (0, row_count - len(self.event_counts)))
        uncertain_items = np.unique(updated_items[trained_event_counts[updated_items] < MAX_UNCERTAIN_EVENT_COUNT])
        return UpdatedCatalogue(updated_model, source_items, windows, time_limited_items, uncertain_items)
