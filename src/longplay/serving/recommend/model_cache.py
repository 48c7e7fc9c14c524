"""The models that one process has loaded, synchronised with the store's item updates and online weights."""

import copy
import dataclasses
import json
import threading
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np
from jaxtyping import Int
from sqlalchemy import Connection, select

from longplay.agents.ann.search import EligibilityFunction, RequestBatch
from longplay.agents.online.exploratory_slates import ExploratorySlates, build_exploratory_slates
from longplay.agents.rankers.ranker import Reranker
from longplay.errors import InputError
from longplay.inference.slates import build_request_timing
from longplay.logs.incremental.reader import encode_request_context
from longplay.logs.incremental.row_table import RowTable, get_event_type_vocabulary, restore_row_table
from longplay.logs.schema.column_names import normalize_name
from longplay.model.catalogue_update import CatalogueUpdater, ItemUpdate, UpdatedCatalogue
from longplay.model.model import Model
from longplay.serving.recommend.online_agent import OnlineWeights
from longplay.serving.store import blobs
from longplay.serving.store.database import Database
from longplay.serving.store.events import get_item_updates_since
from longplay.serving.store.tables import counters_table, models_table
from longplay.state.eligibility import ELIGIBLE
from longplay.state.item_states import LIFETIME_WINDOW, ItemStates
from longplay.state.replay import replay_events

SERVING_BATCH_SIZES = (1, 4, 16)  # requests in one compiled call
MAX_CACHED_CONTEXTS = 1024

EligibilityMatrix = Int[np.ndarray, "requests items"]


def make_eligibility_lookup(eligibility: EligibilityMatrix) -> EligibilityFunction:
    """Returns a function that reads `eligibility` for some requests, at their candidate items or at all items."""

    def get_eligibility(request_indices: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
        if candidates is None:
            return eligibility[request_indices]
        return eligibility[request_indices[:, None], candidates]

    return get_eligibility


def _add_missing_item_states(model: Model) -> Model:
    """A ranker from before format 6 stores no item states. Without them, the warmup would compile another function."""
    predictor = model.predictor
    if not predictor.reads_item_states or model.catalogue.item_states is not None:
        return model
    timeline = predictor.build_item_timeline(model.log.events.take(slice(0)))
    item_states = timeline.compute_catalogue_states(model.catalogue.n_items)
    return dataclasses.replace(model, catalogue=model.catalogue.replace_item_states(item_states))


class ModelVersion:
    """One loaded model of the store.

    Args:
        model_row: Its row in `models_table`.
        model_fields: The contents of its model file.

    Attributes:
        last_trained_seq: The sequence number of the last stored event that a refit added to its log, or 0.
        is_online: Whether its agent is an `OnlineAgent`.
        online_weights: The latest result of online learning, or None if there is none.
    """

    def __init__(self, model_row: Any, model_fields: dict[str, Any]) -> None:
        self.number = model_row.version
        self.last_trained_seq = model_row.absorbed
        self.created_at = model_row.created
        self.is_refit = model_row.origin == "learned"
        self.trained_model = _add_missing_item_states(Model(**model_fields))
        self.agent_name = self.trained_model.report["chosen"]
        self.is_online = self.trained_model.agent.learns_online
        self.online_weights: OnlineWeights | None = None
        self.catalogue_updater = CatalogueUpdater(self.trained_model)
        self._encode_context_cached = lru_cache(MAX_CACHED_CONTEXTS)(self._encode_context_json)

    @cached_property
    def unmerged_rows(self) -> RowTable:
        """The rows of the model's log before they were merged into events. Stored feedback is compared with them."""
        log = self.trained_model.log
        return restore_row_table(log, get_event_type_vocabulary(log))

    def _encode_context_json(self, context_json: str) -> np.ndarray:
        log = self.trained_model.log
        known_names = {normalize_name(name) for name in log.columns.get("context", ())}
        context = json.loads(context_json)
        known_context = {name: value for name, value in context.items() if normalize_name(name) in known_names}
        return encode_request_context(log, known_context)

    def encode_context(self, context: dict[str, Any] | None) -> Int[np.ndarray, " fields"]:
        """Returns the feature codes of `context`. Unknown names are ignored, since a later model may know them.

        Raises:
            InputError: A known name has an invalid value.
        """
        if not context:
            return self.trained_model.log.default_context
        return self._encode_context_cached(json.dumps(context))

    def encode_context_or_default(self, context: dict[str, Any] | None) -> Int[np.ndarray, " fields"]:
        """Returns the feature codes of `context`, or those of an empty context if it has an invalid value."""
        try:
            return self.encode_context(context)
        except InputError:
            return self.trained_model.log.default_context


class ModelSnapshot:
    """An immutable view of `version`, with `updated_catalogue` and the online weights at the time of construction."""

    def __init__(self, version: ModelVersion, updated_catalogue: UpdatedCatalogue) -> None:
        self.version = version
        self.updated_catalogue = updated_catalogue
        self.online_weights = version.online_weights
        self.model = updated_catalogue.model
        self.uncertain_event_counts = np.zeros(len(updated_catalogue.uncertain_items))  # until `replace_item_states`
        self.reward_scale = float(self.model.catalogue.reward_scale)
        if self.online_weights:
            agent = self.online_weights.apply_to_agent(self.model.agent, self.catalogue_row_count)
            self.model = dataclasses.replace(self.model, agent=agent)

    @property
    def needs_item_states(self) -> bool:
        """Whether the model's scores or the exploration depend on the feedback of all users."""
        return self.model.predictor.reads_item_states or len(self.updated_catalogue.uncertain_items) > 0

    def replace_item_states(self, item_states: ItemStates) -> ModelSnapshot:
        """Returns a copy with `item_states`. It shares all that was derived from the model's log."""
        snapshot = copy.copy(self)
        vars(snapshot).update(item_ids=self.item_ids, batch_sizes=self.batch_sizes)
        event_counts = np.asarray(item_states.event_counts)
        snapshot.uncertain_event_counts = event_counts[self.updated_catalogue.uncertain_items, LIFETIME_WINDOW]
        if self.model.predictor.reads_item_states:
            predictor = self.model.predictor.replace_item_states(item_states)
            snapshot.model = copy.copy(self.model)
            vars(snapshot.model).update(catalogue=predictor.catalogue, predictor=predictor)
        return snapshot

    @property
    def online_revision(self) -> int:
        """The revision of `online_weights`, or 0 if there are none."""
        return self.online_weights.revision if self.online_weights else 0

    @property
    def implicit_like_threshold(self) -> float | None:
        """The reward above which a model of implicit feedback learns from an event, or None for any other model.

        Such a model's log has no skips.
        """
        if self.model.agent.head.feedback_type == "choice":
            return self.model.rules.like_threshold
        return None

    @property
    def catalogue_row_count(self) -> int:
        """The number of catalogue rows, the reserved ones included."""
        return len(self.updated_catalogue.source_item_indices)

    @property
    def reserved_row_count(self) -> int:
        """The number of items that can be added before the catalogue changes shape."""
        return self.model.catalogue.n_items - self.model.log.items.size

    @cached_property
    def item_ids(self) -> list[str]:
        """The external id of each item index."""
        return ["", *self.model.log.items.names]

    @cached_property
    def batch_sizes(self) -> tuple[int, ...]:
        """Those of `SERVING_BATCH_SIZES` that the agent's candidate search supports."""
        max_batch_size = self.model.predictor.get_search(self.model.agent).batch_sizes[-1]
        return tuple(batch_size for batch_size in SERVING_BATCH_SIZES if batch_size <= max_batch_size)

    def build_online_slates(
        self, requests: RequestBatch, eligibility: EligibilityMatrix, k: int, rng: np.random.Generator
    ) -> ExploratorySlates:
        """Returns slates from the exploration strategy of an `OnlineAgent`. The snapshot must have online weights.

        Args:
            requests: The state, timing and context of each request.
            eligibility: Each item's eligibility in each request. Only `ELIGIBLE` items are used.
            k: The number of slots in each slate.
            rng: The source of the exploration's random draws.
        """
        assert self.online_weights is not None
        return build_exploratory_slates(
            cast(Reranker, self.model.agent),
            self.online_weights.explorer,
            self.version.agent_name,
            self.model.catalogue,
            self.model.log.settings,
            (*requests, eligibility == ELIGIBLE),
            k,
            rng,
        )

    def _build_warmup_requests(self, request_count: int) -> RequestBatch:
        """Builds requests from the log's last event. Replaying that event compiles the state update too."""
        log = self.model.log
        users = np.resize(log.events.user[-1:], request_count)
        times = np.full(request_count, log.end_time)
        last_events = log.events.take(np.full(request_count, -1))._replace(user=np.arange(request_count))
        states = replay_events(
            self.model.catalogue, self.model.predictor.get_states(users), last_events, last_event_times=times
        ).states
        timings = build_request_timing(log, times, times, times < 0)
        return RequestBatch(states, timings, np.tile(log.default_context, (request_count, 1)))

    def precompile_shapes(self, shapes: Iterable[tuple[int, int]], has_holdout: bool) -> None:
        """Compiles the functions that answer requests, so that no request waits for the compiler.

        Args:
            shapes: Pairs of a request count and a slate size.
            has_holdout: Whether to compile for the holdout's myopic agent too.
        """
        model = self.model
        item_count = model.catalogue.n_items
        agents = [model.agent]
        if has_holdout:
            agents.append(model.predictor.myopic_agent)
        if model.agent.head.feedback_type == "choice":
            agents.append(model.predictor.fallback_agent)
        for request_count, k in shapes:
            requests = self._build_warmup_requests(request_count)
            eligibility = np.full((request_count, item_count), ELIGIBLE, np.int8)
            # Online slates are padded to a single batch size, so one request count compiles them.
            if self.version.is_online and self.online_weights and request_count == 1 and k < item_count:
                self.build_online_slates(requests, eligibility, k, np.random.default_rng())
            for agent in agents:
                model.predictor.recommend_indices(
                    agent, requests, make_eligibility_lookup(eligibility), k, self.batch_sizes
                )


class ModelCache:
    """The live and canary models of a store.

    `sync_models` is slow and runs in the background. `get_current_snapshots` is fast and sees every item update.

    Args:
        database: The store.
        warmup_shapes: Pairs of a request count and a slate size, which are compiled before a model serves.
        holdout: Whether the server has a holdout arm.
    """

    def __init__(
        self, database: Database, warmup_shapes: tuple[tuple[int, int], ...] = (), has_holdout: bool = False
    ) -> None:
        self.database = database
        self.warmup_shapes = warmup_shapes
        self.has_holdout = has_holdout
        self.item_updates: dict[str, ItemUpdate] = {}  # by item id
        self.snapshots: dict[str, ModelSnapshot] = {}  # by status
        self.item_revision = -1
        self.model_revision = -1
        self._lock = threading.Lock()

    def _create_snapshot(self, version: ModelVersion, extra_item_count: int = 0) -> ModelSnapshot:
        item_updates = list(self.item_updates.values())
        return ModelSnapshot(version, version.catalogue_updater.apply_updates(item_updates, extra_item_count))

    def grow_catalogue(self, snapshot: ModelSnapshot) -> ModelSnapshot:
        """Returns `snapshot` with the next catalogue size, to be compiled before its reserved rows run out."""
        return self._create_snapshot(snapshot.version, snapshot.reserved_row_count + 1)

    def get_current_snapshots(self, connection: Connection, item_revision: int) -> dict[str, ModelSnapshot]:
        """Returns the snapshots by status, after applying any new item updates.

        Args:
            connection: A connection to the store.
            item_revision: The store's count of item updates.
        """
        with self._lock:
            if item_revision > self.item_revision:
                new_updates = get_item_updates_since(connection, self.item_revision)
                self.item_updates |= {item_update.id: item_update for item_update in new_updates}
                self.snapshots = {
                    status: self._create_snapshot(snapshot.version) for status, snapshot in self.snapshots.items()
                }
                self.item_revision = item_revision
            return self.snapshots

    def sync_models(self) -> bool:
        """Loads and compiles new models and online weights, then publishes them. Returns whether anything changed."""
        with self.database.begin_read() as connection:
            counters = connection.execute(select(counters_table)).one()
            snapshots = self.get_current_snapshots(connection, counters.item_revision)
            if counters.model_revision == self.model_revision:
                return False
            loaded_snapshots = {snapshot.version.number: snapshot for snapshot in snapshots.values()}
            versions = _load_serving_versions(connection, loaded_snapshots)
        if versions is None:
            return False
        for version in versions.values():
            previous_snapshot = loaded_snapshots.get(version.number)
            # From its first online weights on, an online agent explores through another compiled function.
            if previous_snapshot is None or (version.online_weights and not previous_snapshot.online_weights):
                self._create_snapshot(version).precompile_shapes(self.warmup_shapes, self.has_holdout)
        self._publish_versions(versions, counters.model_revision)
        return True

    def _publish_versions(self, versions: dict[str, ModelVersion], model_revision: int) -> None:
        with self._lock:
            catalogues = {snapshot.version.number: snapshot.updated_catalogue for snapshot in self.snapshots.values()}
            snapshots = {}
            for status, version in versions.items():
                if version.number in catalogues:
                    snapshots[status] = ModelSnapshot(version, catalogues[version.number])
                else:
                    snapshots[status] = self._create_snapshot(version)
            self.snapshots = snapshots
            self.model_revision = model_revision


def _load_serving_versions(
    connection: Connection, loaded_snapshots: dict[int, ModelSnapshot]
) -> dict[str, ModelVersion] | None:
    """Returns the live and canary versions by status, or None if a concurrent rollback removed a model's file."""
    query = select(models_table).where(models_table.c.status.in_(("live", "canary")))
    versions = {}
    for model_row in connection.execute(query).all():
        if model_row.version in loaded_snapshots:
            version = loaded_snapshots[model_row.version].version
        else:
            model_fields = blobs.read_blob(connection, model_row.version, "model")
            if model_fields is None:
                return None
            version = ModelVersion(model_row, model_fields)
        loaded_revision = version.online_weights.revision if version.online_weights else 0
        if model_row.revision > loaded_revision:
            stored_weights = blobs.read_blob(connection, model_row.version, "learned")
            version.online_weights = OnlineWeights(*stored_weights) if stored_weights else None
        versions[model_row.status] = version
    return versions
