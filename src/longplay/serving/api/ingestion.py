"""Validates feedback and item updates against the live model, and converts item ids to its canonical form."""

import time
from typing import Any

from longplay.model.catalogue_update import encode_item_features
from longplay.model.model import Model
from longplay.serving.api.feedback_rewards import compute_feedback_rewards
from longplay.serving.recommend.model_cache import ModelCache
from longplay.serving.schemas import FeedbackRequest, ItemUpdateRequest
from longplay.serving.store import events
from longplay.serving.store.database import Database
from longplay.serving.store.tables import hash_user_id

UNBOUNDED_AVAILABILITY = {"available_from": 0.0, "available_until": 1e15}  # the Unix seconds stored for a null
BATCH_EVENT_OFFSET_SECONDS = 1e-6  # between the events of a batch that have no time, which preserves their order


class IngestionHandler:
    """Prepares feedback and item updates for `database`, using the live model of `model_cache`."""

    def __init__(self, database: Database, model_cache: ModelCache) -> None:
        self.database = database
        self.model_cache = model_cache

    @property
    def _live_model(self) -> Model:
        return self.model_cache.snapshots["live"].version.trained_model

    def build_event_rows(self, batch: list[FeedbackRequest]) -> list[dict[str, Any]]:
        """Returns a row of the events table, without `seq`, for each event of `batch`, which is received now."""
        model = self._live_model
        received_at = time.time()
        rewards = compute_feedback_rewards(model, batch)
        rows = []
        for index, (feedback, reward) in enumerate(zip(batch, rewards, strict=True)):
            user_id = str(feedback.effective_user_id)
            row = {name: getattr(feedback, name) for name in events.EVENT_API_FIELDS}
            row["key"] = hash_user_id(user_id)
            row["user"] = user_id
            row["item"] = model.log.items.canonicalize_id(feedback.item)
            row["reward"] = reward
            row["received"] = received_at
            if feedback.time is None:
                row["time"] = received_at + index * BATCH_EVENT_OFFSET_SECONDS
            rows.append(row)
        return rows

    def put_item(self, item_id: str, update: ItemUpdateRequest) -> bool:
        """Applies `update` to the item `item_id`, and returns whether the item is still deleted."""
        log = self._live_model.log
        encode_item_features(log, update.features or {})  # raises for a value that the model cannot encode
        changes = update.model_dump(exclude_unset=True, exclude={"restore"})
        for name, unbounded_time in UNBOUNDED_AVAILABILITY.items():
            if name in changes and changes[name] is None:
                changes[name] = unbounded_time
        if update.restore or not update.model_fields_set:
            changes["withdrawn"] = None
        stored_item = events.upsert_item(self.database, log.items.list_variants(item_id), changes)
        return stored_item.withdrawn is not None

    def delete_item(self, item_id: str) -> None:
        """Marks the item `item_id` as deleted, which excludes it from all later lists."""
        id_variants = self._live_model.log.items.list_variants(item_id)
        events.upsert_item(self.database, id_variants, {"withdrawn": time.time()})
