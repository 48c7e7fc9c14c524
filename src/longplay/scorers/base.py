"""The `Scorer` interface, the arguments and result of a fit function, and array operations that scorers share.

A fit function has the signature `fit(data: TrainingData, fit_context: FitContext, config) -> FitResult`. It receives
`config`, an instance of its algorithm's config class, by keyword. It runs in up to three modes:

| Mode | `data` | `compute_validation_score` | `previous_result` | `is_new_event` |
|---|---|---|---|---|
| First fit | without the validation events | a function | None | None |
| Refit | all events | None | of the first fit | None |
| Incremental refit (`train --from`) | old and new events | None | of the saved model | a mask |
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from longplay.arrays import LARGE_CATALOGUE_SIZE, Array, Events, FeedbackType, ItemText, mark_group_starts
from longplay.errors import InputError
from longplay.nets.layers import to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.settings import Settings
from longplay.state.eligibility import EligibilityRules
from longplay.state.item_timeline import ItemTimeline
from longplay.state.replay import REPLAY_CHUNK_USER_COUNT
from longplay.state.request_rows import (
    RequestRows,
    RowFunction,
    build_logged_rows,
    get_request_start_rows,
    map_request_rows,
)
from longplay.state.types import Catalogue, State

ItemSelection = Int[Array, " n"] | None  # item indices, or None for the whole catalogue


class Scorer(eqx.Module):
    """An immutable model that scores items for one user's state.

    A subclass declares its parameters as fields and implements `__call__`. An array axis that its annotation names
    `items` or `users` grows with the catalogue, and a deleted user's row is reset. A `ScorerEnsemble` calibrates the
    scores to expected rewards.

    Attributes:
        scores_all_items: Whether `items=None` gives each item the score that selecting it would. It is false for a
            scorer that then ranks only a subset of candidates.
        is_contextual: Whether the scores depend on the slot and on the items just shown, and so change within a list.
        is_request_dependent: Whether the scores depend on a request's time and context even with implicit feedback.
    """

    scores_all_items: ClassVar[bool] = True
    is_contextual: ClassVar[bool] = False
    is_request_dependent: ClassVar[bool] = False

    @property
    def shortlist_size(self) -> int:
        """If positive, a head computes exact scores for only this many items: the best by `approximate_scores`."""
        return 0

    @property
    def reads_item_states(self) -> bool:
        """Whether the scores depend on `catalogue.item_states`. Callers update those only for such a scorer."""
        return False

    @property
    def is_listwise(self) -> bool:
        """Whether an item's score depends on the other items that are scored with it."""
        return False

    @abstractmethod
    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Float[Array, " n"]:
        """Scores items for one request. It must be a pure JAX function, because callers compile and batch it.

        Args:
            catalogue: The features of items and users.
            state: One user's state at the time of the request.
            context: The request's feature codes, of shape `[len(catalogue.context_fields)]`.
            items: The indices of the items to score, or None for all `catalogue.n_items`. They can include duplicates
                and index 0, which is the unknown item and also the padding.

        Returns:
            One score for each item, on any scale. Higher is better.
        """

    def approximate_scores(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        """Returns scores that are fast enough for a whole catalogue. By default they are those of `__call__`."""
        return self(catalogue, state, context, items)

    def score_page(
        self, catalogue: Catalogue, state: State, contexts: Int[Array, "n fields"], items: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        """Scores the `items` of one page, padded with item 0. Each has a row of `contexts`, with its position."""

        def score_slot(context: Array, item: Array) -> Array:
            return self(catalogue, state, context, item[None])[0]

        return jax.vmap(score_slot)(contexts, items)

    def get_sparse_candidates(self, catalogue: Catalogue, state: State) -> Int[Array, " n"] | None:
        """Returns the top-scoring items of `catalogue` for `state`, padded with 0, or None for a dense scorer.

        Override it in a scorer that gives 0 to nearly all items, because the approximate nearest-neighbour index
        cannot find the other items.
        """
        return None

    @property
    def has_memory_explanation(self) -> bool:
        """Whether the scorer has `explain_memory_read`, which reports the history items that it attended to."""
        return False

    def delete_users(self, users: Int[np.ndarray, " n"]) -> Self:
        """Returns the scorer without the parameters of `users`.

        Override it only for parameters that no `users` axis covers. The caller resets the rows of such an axis.
        """
        return self

    def reset_new_items(self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]) -> Self:
        """Returns the scorer with the values reset that a new item must not copy from a similar one, such as its age.

        Args:
            is_new: Marks the items that were added after training.
            release_minutes: The epoch minute at which each of them became available.
        """
        return self


class TrainingData(NamedTuple):
    """The first argument of a fit function: the training events and their interpretation.

    Attributes:
        catalogue: The features of items and users. Its `n_items` and `n_users` give the sizes of parameter tables.
        events: NumPy columns such as `user`, `item`, `reward` and `time`, sorted by user and then by time.
        feedback_type: `"binary"` or `"real"` for explicit feedback, whose log includes skips, and `"choice"` for
            implicit feedback, where every event is a positive.
        eligibility_rules: Which items may be recommended to a user at a given time.
        settings: For the keys of `CommonSettings`. An algorithm receives its specific keys in its config.
        has_timestamps: Whether the log has timestamps. Otherwise only the order of a user's events is meaningful.
        item_text: The words and text embeddings of the items, if they have text.
        item_timeline: Gives the item states at any time, or is None without timestamps. Train on the states at each
            event's time: those in `catalogue` are as of the end of the whole log.
    """

    catalogue: Catalogue
    events: Events
    feedback_type: FeedbackType
    eligibility_rules: EligibilityRules
    settings: Settings
    has_timestamps: bool
    item_text: ItemText | None = None
    item_timeline: ItemTimeline | None = None

    @property
    def scaled_rewards(self) -> Float[np.ndarray, " events"]:
        """Each event's reward, in units of `catalogue.reward_scale`."""
        return self.events.reward / np.asarray(self.catalogue.reward_scale)

    @property
    def is_liked(self) -> Bool[np.ndarray, " events"]:
        """Marks the events whose reward exceeds the like threshold."""
        return self.events.reward > self.eligibility_rules.like_threshold

    def require_explicit_feedback(self, agent_name: str) -> Literal["binary", "real"]:
        """Returns `feedback_type`, or raises `InputError` about `agent_name` if the feedback is implicit."""
        if self.feedback_type == "choice":
            raise InputError(
                f"Agent {agent_name!r} learns from skips, and every row of this log is a positive. "
                "Name the column that holds the outcome with --column reward=NAME, or use --agent myopic."
            )
        return self.feedback_type

    def select_events(self, rows: np.ndarray) -> TrainingData:
        """Returns the data with only the events in `rows`, which is a mask or an array of ascending indices."""
        return self._replace(events=self.events.take(rows))

    def select_likes(self) -> TrainingData:
        """Returns the data with only the liked events, as implicit feedback."""
        return self.select_events(self.is_liked)._replace(feedback_type="choice")

    def get_request_start_rows(self) -> Int[np.ndarray, " events"]:
        """Returns the first row of each event's request. Only the events before that row may predict it.

        With implicit feedback, simultaneous events are still a sequence, in the order of the log.
        """
        merge_simultaneous = self.has_timestamps and self.feedback_type != "choice"
        return get_request_start_rows(self.events, merge_simultaneous=merge_simultaneous)

    def compute_exposure_imbalance(self) -> float:
        """Returns the KL divergence of the logged items' frequencies from uniform, in nats, capped at 1."""
        item_frequencies = np.bincount(self.events.item) / self.events.row_count
        uniform_frequency = 1 / np.count_nonzero(item_frequencies)
        divergence = scipy.special.rel_entr(item_frequencies, uniform_frequency).sum()
        return min(float(divergence), 1.0)

    def compute_step_count(self, steps_per_event: float, min_steps: int = 32, max_steps: int = 100_000) -> int:
        """Returns a positive number of training steps that grows with the number of events.

        It is `steps_per_event` for each event, clipped to `[min_steps, max_steps]` and scaled by `settings.effort`.
        """
        clipped_step_count = np.clip(steps_per_event * self.events.row_count, min_steps, max_steps)
        return int(clipped_step_count * self.settings.effort) + 1


class FitResult(NamedTuple):
    """The result of a fit function, which a refit receives as `FitContext.previous_result`.

    Attributes:
        scorer: The fitted scorer.
        hyperparameters: The values that a refit needs besides `scorer`, such as the result of a search. They are saved
            with the model, so their keys must not change.
        is_refit_required: Whether the refit must run even after the time budget has expired. It must then be fast.
    """

    scorer: Scorer
    hyperparameters: Mapping[str, Any] = {}
    is_refit_required: bool = False


class FitContext(NamedTuple):
    """The second argument of a fit function.

    Attributes:
        compute_validation_score: Evaluates a scorer on the validation events. Higher is better. It is None in a refit,
            which tunes no hyperparameters.
        rng: The only source of randomness to use, so that the seed determines the model.
        budget: The time limit. Stop iterating once `budget.remaining_seconds` is 0 or less.
        previous_result: In a refit, the result of the previous fit, for its hyperparameters and for a warm start.
        is_new_event: In an incremental refit, which must be fast, marks the events that the saved model was not
            trained on.
    """

    compute_validation_score: Callable[[Scorer], float] | None
    rng: np.random.Generator
    budget: TimeBudget
    previous_result: FitResult | None = None
    is_new_event: Bool[np.ndarray, " events"] | None = None

    def get_previous_scorer[T](self, scorer_class: type[T]) -> T:
        """Returns the scorer of `previous_result`, which must be an instance of `scorer_class`."""
        assert self.previous_result is not None
        scorer = self.previous_result.scorer
        assert isinstance(scorer, scorer_class)
        return scorer

    def build_validation_loss(self, build_scorer: Callable[[Any], Scorer]) -> Callable[[Any], float] | None:
        """Returns the early-stopping loss for `fit_by_gradient_descent`, or None if there is no validation data.

        Args:
            build_scorer: Converts the network that is being trained to a scorer.
        """
        compute_score = self.compute_validation_score
        if compute_score is None:
            return None

        def compute_validation_loss(network: Any) -> float:
            return -compute_score(build_scorer(network))

        return compute_validation_loss

    def sample_refit_rows(self, row_count: int) -> Int[np.ndarray, " rows"]:
        """Returns the indices of the events to train on, out of `row_count`.

        An incremental refit gets the new events, and a sample of the old ones at a rate equal to the fraction of new
        events. Any other fit gets all events.
        """
        if self.is_new_event is None:
            return np.arange(row_count)
        is_sampled = self.rng.random(row_count) < self.is_new_event.mean()
        return np.flatnonzero(self.is_new_event | is_sampled)


FitFunction = Callable[[TrainingData, FitContext], FitResult]  # a scorer's fit function, with its config bound


def _score_items(scorer: Scorer, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
    return scorer(catalogue, state, context, items)


def _score_page(scorer: Scorer, catalogue: Catalogue, state: State, contexts: Array, items: Array) -> Array:
    return scorer.score_page(catalogue, state, contexts, items)


def score_request_rows(
    scorer: Scorer, catalogue: Catalogue, rows: RequestRows, label: str | None = None
) -> Float[np.ndarray, " n"]:
    """Returns the score that `scorer` gives each of `rows` of `catalogue`. `label` describes a progress bar."""
    if not scorer.reads_item_states:
        rows = rows._replace(item_states=None)
    function = _score_page if scorer.is_listwise else _score_items
    return map_request_rows(function, scorer, catalogue, rows, is_page=scorer.is_listwise, label=label)


def map_logged_rows(
    function: RowFunction, parameters: Any, data: TrainingData, rows: Int[np.ndarray, " n"], *, is_page: bool
) -> Any:
    """Returns `map_request_rows` for the events of `data` at the ascending `rows`, with the states before them."""
    start_rows = data.get_request_start_rows()[rows]
    request_starts = np.flatnonzero(mark_group_starts(start_rows))
    chunk_outputs = []
    # Only one chunk's user states are in memory at a time.
    for chunk in np.split(np.arange(len(rows)), request_starts[REPLAY_CHUNK_USER_COUNT::REPLAY_CHUNK_USER_COUNT]):
        request_rows = build_logged_rows(
            data.catalogue, data.events, rows[chunk], start_rows[chunk], data.item_timeline
        )
        chunk_outputs.append(map_request_rows(function, parameters, data.catalogue, request_rows, is_page=is_page))
    return jax.tree.map(lambda *outputs: np.concatenate(outputs), *chunk_outputs)


def fit_linear_approximation(features: Float[np.ndarray, "n features"], scores: Float[np.ndarray, " n"]) -> Array:
    """Returns the ridge regression of `scores` on `features`, with the intercept last."""
    design = np.column_stack([features, np.ones(len(features))])
    return to_device_float32(np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ scores))


def select_item_rows(table: Array, items: ItemSelection) -> Array:
    """Returns the rows of `table` for `items`, or the whole `table` if `items` is None."""
    return table if items is None else table[items]


def scatter_add(
    catalogue: Catalogue, target_items: Int[Array, " m"], values: Float[Array, " m"], items: ItemSelection
) -> Float[Array, " n"]:
    """Returns, for each of `items`, the sum of the `values` whose element of `target_items` is that item.

    It selects the cheapest of four equivalent algorithms from the sizes of the arrays and of `catalogue`.
    """
    max_comparison_count = 16 * min(catalogue.n_items, LARGE_CATALOGUE_SIZE // 8)
    if items is not None and len(items) * len(target_items) <= max_comparison_count:
        return (items[:, None] == target_items) @ values

    if items is None or catalogue.n_items <= LARGE_CATALOGUE_SIZE:
        sums = jnp.zeros(catalogue.n_items).at[target_items].add(values)
        return select_item_rows(sums, items)

    if len(items) > LARGE_CATALOGUE_SIZE // 16:
        # A selection of this size is shared by a batch of users, so the lookup table is built once for the batch.
        index_by_item = jnp.full(catalogue.n_items, len(items)).at[items].set(jnp.arange(len(items)))
        sums = jnp.zeros(len(items)).at[index_by_item[target_items]].add(values, mode="drop")
        return sums[index_by_item[items]]

    sorted_items = jnp.sort(items)
    target_indices = jnp.searchsorted(sorted_items, target_items, method="scan_unrolled")
    item_indices = jnp.searchsorted(sorted_items, items, method="scan_unrolled")
    sums = jnp.zeros(len(items))
    is_selected_target = sorted_items[target_indices] == target_items
    sums = sums.at[target_indices].add(values * is_selected_target)
    return sums[item_indices]


def score_in_chunks[T](score_items: Callable[[Array], T], items: Int[Array, " n"], chunk_size: int = 128) -> T:
    """Returns `score_items(items)`, computed `chunk_size` items at a time to bound a network's memory use."""
    if len(items) <= chunk_size:
        return score_items(items)
    padded_items = jnp.pad(items, (0, -len(items) % chunk_size))
    chunk_outputs = jax.lax.map(score_items, padded_items.reshape(-1, chunk_size))

    def concatenate_chunks(output: Array) -> Array:
        return output.reshape(-1, *output.shape[2:])[: len(items)]

    return jax.tree.map(concatenate_chunks, chunk_outputs)


def compute_recency_weights(state: State, decay: Float[Array, ""] | float) -> Float[Array, " window"]:
    """Returns each event's weight in `state`: 0 for a skip, and for a like `decay ** (number of later likes)`."""
    later_like_counts = jnp.cumsum(state.liked) - state.liked
    return state.liked * decay**later_like_counts
