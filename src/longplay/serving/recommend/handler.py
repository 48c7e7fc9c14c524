"""Answers a batch of requests: assigns their models, builds their slates and responses, and logs them."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json, to_json
from sqlalchemy import Connection, select

from longplay.errors import InputError
from longplay.inference.slates import COMPILED_SLATE_SIZES
from longplay.model.model import FALLBACK_SOURCE
from longplay.serving import telemetry
from longplay.serving.recommend.arms import assign_arm
from longplay.serving.recommend.exploration import build_agent_slates
from longplay.serving.recommend.item_state_cache import ItemStateCache
from longplay.serving.recommend.model_cache import ModelCache, ModelSnapshot
from longplay.serving.recommend.request_log import RequestLogEntry, read_user_records, write_request_log
from longplay.serving.recommend.slates import (
    SlateRequest,
    SlateResult,
    build_fallback_slates,
    compute_request_eligibility,
    list_unranked_candidates,
)
from longplay.serving.recommend.state_cache import CachedUserState, UserRecord, UserStateCache
from longplay.serving.schemas import RecommendRequest
from longplay.serving.store.database import Database
from longplay.serving.store.events import get_deletions_since
from longplay.serving.store.feedback_log import MAX_CLIENT_SKEW_SECONDS, RequestDetail
from longplay.serving.store.tables import counters_table, format_request_id_prefix
from longplay.settings import ServerSettings

MAX_TRACKED_RETURNED_ITEMS = 500  # per visit
_SELECT_COUNTERS = select(counters_table.c.item_revision, counters_table.c.seq)


class QueuedRequest(NamedTuple):
    """A request as it waits for a batch."""

    body: RecommendRequest
    received_at: float  # in seconds since 1970, by the server's clock
    is_preview: bool = False  # a preview is not logged and does not explore
    is_ranking: bool = False  # every one of `body.candidates` is returned

    @property
    def time(self) -> float:
        """The time that the caller gave, or else `received_at`."""
        return self.received_at if self.body.time is None else self.body.time


class PreparedRequest(NamedTuple):
    """A request with its user's record, arm and state."""

    batch_index: int
    queued_request: QueuedRequest
    user_record: UserRecord
    arm: str
    is_logged: bool
    slate_request: SlateRequest


class RequestGroup(NamedTuple):
    """The values shared by requests whose slates are built in one call."""

    snapshot: ModelSnapshot
    is_myopic: bool
    slate_size: int
    is_preview: bool


class RecommendHandler:
    """Answers requests with the models of `model_cache` under `settings`, and logs them to `database`.

    It is not thread-safe.
    """

    def __init__(self, database: Database, model_cache: ModelCache, settings: ServerSettings) -> None:
        self.database = database
        self.model_cache = model_cache
        self.settings = settings
        self.state_cache = UserStateCache()
        self.item_state_cache = ItemStateCache()
        self.rng = np.random.default_rng()
        self.last_deletion_seq = 0

    def evict_deleted_users(self) -> None:
        """Removes deleted users' states from memory. A request would find such a state stale in any case."""
        with self.database.begin_read() as connection:
            deleted_users = get_deletions_since(connection, self.last_deletion_seq)
        self.state_cache.evict_users(set(deleted_users))
        self.last_deletion_seq = max(deleted_users.values(), default=self.last_deletion_seq)

    def handle_requests(self, requests: Sequence[QueuedRequest]) -> list[Any]:
        """Returns a response or an `InputError` for each of `requests`, in which no user may occur twice."""
        results: list[Any] = [None] * len(requests)
        with self.database.begin_read() as connection:
            requests_by_group = self._prepare_requests(connection, requests, results)
        log_entries = []
        for group, group_requests in requests_by_group.items():
            slate_requests = [request.slate_request for request in group_requests]
            slates, returned_ids_by_request = self._build_slates(group, slate_requests)
            for request, slate, returned_item_ids in zip(group_requests, slates, returned_ids_by_request, strict=True):
                response, detail = self._build_response(group.snapshot, request, slate)
                results[request.batch_index] = response
                if request.is_logged:
                    request_row = self._build_request_row(request, response, detail, slate.has_model_failed)
                    user_row = self._build_user_row(request, detail, returned_item_ids)
                    log_entries.append(RequestLogEntry(request_row, user_row))
        if log_entries:
            write_request_log(self.database, log_entries)
        return results

    def _prepare_requests(
        self, connection: Connection, requests: Sequence[QueuedRequest], results: list[Any]
    ) -> dict[RequestGroup, list[PreparedRequest]]:
        """Returns the valid `requests` by group, and puts the error of each invalid one at its index in `results`."""
        item_revision, latest_seq = connection.execute(_SELECT_COUNTERS).one()
        snapshots = self.model_cache.get_current_snapshots(connection, item_revision)
        live_snapshot = snapshots["live"]
        canary_version = snapshots["canary"].version.number if "canary" in snapshots else None
        is_live_agent_myopic = live_snapshot.model.predictor.myopic_agent is live_snapshot.model.agent
        user_ids = [request.body.effective_user_id for request in requests]
        trained_user_ids = live_snapshot.version.trained_model.log.users
        users, deletion_time_by_key = read_user_records(connection, trained_user_ids, user_ids)
        arms = [assign_arm(user.key, canary_version, self.settings) for user in users]

        indices_by_group: dict[RequestGroup, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            try:
                live_snapshot.version.encode_context(request.body.context)
            except InputError as error:
                results[index] = error
                continue
            snapshot = snapshots.get(arms[index], live_snapshot)
            snapshot = self.item_state_cache.advance_snapshot(connection, snapshot, latest_seq, request.time)
            is_myopic = arms[index] == "holdout" and not is_live_agent_myopic
            slate_size = next(slate_size for slate_size in COMPILED_SLATE_SIZES if slate_size >= request.body.k)
            indices_by_group[RequestGroup(snapshot, is_myopic, slate_size, request.is_preview)].append(index)

        requests_by_group = {}
        for group, indices in indices_by_group.items():
            group_users = [users[index] for index in indices]
            user_states = self.state_cache.get_user_states(connection, group.snapshot, group_users)
            group_requests = []
            for index, user, user_state in zip(indices, group_users, user_states, strict=True):
                request = requests[index]
                is_logged = _should_log_request(request, deletion_time_by_key.get(user.key))
                slate_request = _build_slate_request(group.snapshot, request, user, user_state)
                group_requests.append(PreparedRequest(index, request, user, arms[index], is_logged, slate_request))
            requests_by_group[group] = group_requests
        return requests_by_group

    def _build_slates(
        self, group: RequestGroup, requests: list[SlateRequest]
    ) -> tuple[list[SlateResult], list[list[str]]]:
        """Returns each request's slate, and the ids of its visit's returned items that remain excluded."""
        snapshot = group.snapshot
        epsilon = 0 if group.is_preview or self.settings.shadow else self.settings.explore
        eligibility, returned_ids_by_request = compute_request_eligibility(snapshot, requests)
        try:
            agent = snapshot.model.predictor.myopic_agent if group.is_myopic else snapshot.model.agent
            slates = build_agent_slates(snapshot, agent, requests, eligibility, group.slate_size, epsilon, self.rng)
        except Exception:
            telemetry.log_failure("model failed", model=snapshot.version.number)
            slates = build_fallback_slates(snapshot, requests, eligibility)
        return slates, returned_ids_by_request

    def _build_response(
        self, snapshot: ModelSnapshot, request: PreparedRequest, slate: SlateResult
    ) -> tuple[dict[str, Any], RequestDetail]:
        """Returns the body of the response, and the detail that is logged with the request."""
        body, received_at, is_preview, is_ranking = request.queued_request
        id_by_index = snapshot.item_ids
        item_ids = [id_by_index[item] for item in slate.items]
        extra_fields = {}
        if is_ranking:
            is_unknown_by_id = list_unranked_candidates(snapshot.model.log, body.candidates or [], slate.items)
            extra_fields["unknown"] = [item_id for item_id, is_unknown in is_unknown_by_id.items() if is_unknown]
            item_ids.extend(is_unknown_by_id)
            slate = slate.pad_slots(len(item_ids))
        if self.settings.shadow and not is_preview:
            # The caller gets back the items that its own system showed, and the slate is only logged.
            trained_item_ids = snapshot.version.trained_model.log.items
            shown_ids = {trained_item_ids.canonicalize_id(item_id): item_id for item_id in body.shown or ()}
            source = "shadow"
            slots = [{"item": item_id, "score": 0.0, "propensity": None} for item_id in shown_ids.values()]
            detail = RequestDetail(items=list(shown_ids), shadow=item_ids)
        else:
            source = _get_slate_source(snapshot, slate, request.arm)
            slots = [
                {"item": item_id, "score": snapshot.reward_scale * score, "propensity": propensity}
                for item_id, score, propensity in zip(item_ids, slate.scores, slate.propensities, strict=True)
            ]
            detail = RequestDetail(items=item_ids, propensities=slate.propensities, eligible=slate.eligible_count)
            detail["candidates"] = [id_by_index[item] for item in slate.candidates if item]
            if slate.explorer_credits and snapshot.online_weights:
                detail["credit"] = slate.explorer_credits
                detail["revision"] = snapshot.online_weights.revision
        if snapshot.model.log.settings.surface == "page":
            detail["page"] = True
        if body.visit:
            detail["visit"] = body.visit
        if body.context:
            detail["context"] = body.context
        request_id = format_request_id_prefix(received_at) + secrets.token_hex(8)
        response = {"request": request_id, "items": slots, "source": source, "model": snapshot.version.number}
        return response | extra_fields, detail

    def _build_request_row(
        self, request: PreparedRequest, response: dict[str, Any], detail: RequestDetail, has_model_failed: bool
    ) -> dict[str, Any]:
        received_at = request.queued_request.received_at
        return {
            "id": response["request"],
            "key": request.user_record.key,
            "time": request.slate_request.time,
            "received": received_at,
            "milliseconds": 1000 * (time.time() - received_at),
            "model": response["model"],
            "arm": "shadow" if self.settings.shadow else request.arm,
            "failed": int(has_model_failed),
            "detail": to_json(detail).decode(),
        }

    def _build_user_row(
        self, request: PreparedRequest, detail: RequestDetail, returned_item_ids: list[str]
    ) -> dict[str, Any]:
        """Returns the user's row, with the slate appended to the visit's earlier `returned_item_ids`."""
        slate_item_ids = detail.get("shadow", detail["items"])
        tracked_item_ids = (returned_item_ids + slate_item_ids)[-MAX_TRACKED_RETURNED_ITEMS:]
        visit_record = [request.queued_request.body.visit, request.slate_request.time, tracked_item_ids]
        user_row: dict[str, Any] = {
            "key": request.user_record.key,
            "seq": 0,
            "deletion_seq": request.user_record.deletion_seq,
            "returned": to_json(visit_record).decode(),
            "enrolled": None,
            "held_out": None,
        }
        if not self.settings.shadow:
            user_row["enrolled"] = request.queued_request.received_at
            user_row["held_out"] = int(request.arm == "holdout")
        return user_row


def _should_log_request(request: QueuedRequest, deleted_at: float | None) -> bool:
    """Returns False for a preview, and for a request that was in the queue when its user was deleted."""
    if request.is_preview:
        return False
    if deleted_at is None:
        return True
    # The upper bound limits the effect of a deletion that was recorded by a clock far ahead.
    return not 0 <= deleted_at - request.received_at <= MAX_CLIENT_SKEW_SECONDS


def _get_slate_source(snapshot: ModelSnapshot, slate: SlateResult, arm: str) -> str:
    if not slate.is_personalised:
        return FALLBACK_SOURCE
    if arm == "holdout":
        return "myopic"
    return snapshot.version.agent_name


def _build_slate_request(
    snapshot: ModelSnapshot, request: QueuedRequest, user: UserRecord, user_state: CachedUserState
) -> SlateRequest:
    """A request continues the previous visit if the visit ids match or, without both ids, if the gap is short."""
    body = request.body
    request_time = request.time
    returned_item_ids = []
    if user.returned_items_json and not request.is_preview:
        previous_visit_id, previous_time, previous_item_ids = from_json(user.returned_items_json)
        if previous_visit_id and body.visit:
            is_same_visit = previous_visit_id == body.visit
        else:
            is_same_visit = abs(request_time - previous_time) <= 60 * snapshot.model.log.settings.visit_gap_minutes
        if is_same_visit:
            returned_item_ids = previous_item_ids
    context = snapshot.version.encode_context_or_default(body.context)
    return SlateRequest(body, request_time, context, returned_item_ids, user_state, request.is_ranking)
