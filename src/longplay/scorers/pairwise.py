"""BPR, FPMC, DREAM and RUM: next-item models trained on likes with the pairwise loss of Rendle et al. (2009).

The four share `PairwiseNetwork`, and differ in its sequential term. Each term is called with:

- `history`: the latest liked items, latest first, padded with 0.
- `history_factors`: their factors, with zeros for the padding.
- `items`: the items to score.
- `item_factors`: the factors of `items`.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.arrays import Array
from longplay.learning.optimizer import SparseEmbeddingSpec, TrainingSchedule, fit_by_gradient_descent
from longplay.nets.encoders import GRU, RUM_MEMORY_SLOT_COUNT
from longplay.nets.layers import Dense, sample_normal_weights
from longplay.scorers.base import FitContext, FitResult, ItemSelection, Scorer, TrainingData, select_item_rows
from longplay.settings.algorithms import PairwiseConfig, RUMConfig
from longplay.state.features import get_latest_items
from longplay.state.replay import collect_observations
from longplay.state.types import Catalogue, State

BPR_NEGATIVE_COUNT = 128  # drawn uniformly from the catalogue, and shared by a batch
RUM_MEMORY_WEIGHT = 0.2  # RUM's alpha
EmbeddingRows = Float[Array, "n width"]
History = Int[Array, " history"]


class FPMCTransitionTerm(eqx.Module):
    """FPMC's factorised Markov chain (Rendle et al., 2010): the dot product of the previous and the next item."""

    previous_item_factors: Float[Array, "items width"]
    next_item_factors: Float[Array, "items width"]

    def __call__(
        self, history: History, history_factors: EmbeddingRows, items: ItemSelection, item_factors: EmbeddingRows
    ) -> Array:
        scores = select_item_rows(self.next_item_factors, items) @ self.previous_item_factors[history[0]]
        has_history = history[0] > 0
        return scores * has_history


class DREAMRecurrentTerm(eqx.Module):
    """The dot product of an item with DREAM's recurrent user state (Yu et al., 2016). Each basket is one item."""

    encoder: GRU

    def __call__(
        self, history: History, history_factors: EmbeddingRows, items: ItemSelection, item_factors: EmbeddingRows
    ) -> Array:
        hidden_states = self.encoder(history_factors[None, ::-1], history[None, ::-1] > 0)
        scores = item_factors @ hidden_states[0, -1]
        has_history = history[0] > 0
        return scores * has_history


class RUMItemMemory(eqx.Module):
    """Item-level RUM (Chen et al., 2018): each candidate attends to a memory of the latest items."""

    def __call__(
        self, history: History, history_factors: EmbeddingRows, items: ItemSelection, item_factors: EmbeddingRows
    ) -> Array:
        similarities = history_factors @ item_factors.T
        attention_weights = jax.nn.softmax(jnp.where(history[:, None] > 0, similarities, -1e9), 0)
        return RUM_MEMORY_WEIGHT * (attention_weights * similarities).sum(0)


class RUMFeatureMemory(eqx.Module):
    """Feature-level RUM (Chen et al., 2018): each history item erases from and adds to the slots that it addresses.

    Attributes:
        key_layer: Maps an item's factors to a logit for each memory slot. Its keys are shared by all users.
        write_layer: Maps an item's factors to the erase vector and the add vector, before their activations.
    """

    key_layer: Dense
    write_layer: Dense

    def __call__(
        self, history: History, history_factors: EmbeddingRows, items: ItemSelection, item_factors: EmbeddingRows
    ) -> Array:
        def write_item(memory: Array, factors: Array) -> tuple[Array, None]:
            write_weights = jax.nn.softmax(self.key_layer(factors))[:, None]
            erase_vector, add_vector = jnp.split(self.write_layer(factors), 2)
            is_valid = (factors != 0).any()
            write_weights = write_weights * is_valid
            erased_memory = memory * (1 - write_weights * jax.nn.sigmoid(erase_vector))
            return erased_memory + write_weights * jnp.tanh(add_vector), None

        empty_memory = jnp.zeros((RUM_MEMORY_SLOT_COUNT, history_factors.shape[1]))
        memory, _ = jax.lax.scan(write_item, empty_memory, history_factors[::-1])
        # The read weights are the same for every user. Without the barrier, XLA recomputes them for each.
        read_weights = jax.lax.optimization_barrier(jax.nn.softmax(self.key_layer(item_factors)).T)
        slot_scores = (weights * (item_factors @ slot) for weights, slot in zip(read_weights, memory, strict=True))
        return RUM_MEMORY_WEIGHT * sum(slot_scores)


SequentialTerm = FPMCTransitionTerm | DREAMRecurrentTerm | RUMItemMemory | RUMFeatureMemory


class PairwiseNetwork(eqx.Module):
    """The sum of the item's bias, the dot product of the user's and the item's factors, and a sequential term."""

    user_factors: Float[Array, "users width"] | None  # None for DREAM
    item_factors: Float[Array, "items width"]
    item_biases: Float[Array, " items"]
    sequential_term: SequentialTerm | None  # None for BPR

    def __call__(self, user: Int[Array, ""], history: History, items: ItemSelection) -> Float[Array, " n"]:
        """Scores `items` for `user`, whose latest liked items are `history`."""
        item_factors = select_item_rows(self.item_factors, items)
        scores = select_item_rows(self.item_biases, items)
        if self.user_factors is not None:
            scores = scores + item_factors @ self.user_factors[user] * (user > 0)
        if self.sequential_term is not None:
            history_factors = self.item_factors[history] * (history > 0)[:, None]
            scores = scores + self.sequential_term(history, history_factors, items, item_factors)
        return scores


class PairwiseScorer(Scorer):
    """Applies `network` to the user and their latest `history_length` likes."""

    network: PairwiseNetwork
    history_length: int

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        return self.network(state.user, _get_liked_history(self.history_length, catalogue, state), items)


class _PairwiseBatch(NamedTuple):
    user: Int[np.ndarray, " n"]
    history: Int[np.ndarray, "n history"]
    positive_item: Int[np.ndarray, " n"]


def _get_liked_history(history_length: int, catalogue: Catalogue, state: State, *_: Array) -> History:
    """A `StateObserver` that returns the latest `history_length` liked items of `state`."""
    return get_latest_items(state, state.liked > 0.5, history_length)


def compute_bpr_loss(positive_scores: Float[Array, " n"], negative_scores: Float[Array, "n m"]) -> Array:
    """Returns the BPR loss (Rendle et al., 2009): the mean of `-log sigmoid(positive_scores - negative_scores)`."""
    return jax.nn.softplus(negative_scores - positive_scores[:, None]).mean()


def _sample_batch_items(
    network: PairwiseNetwork, batch: _PairwiseBatch, key: PRNGKeyArray
) -> Int[Array, " n+negatives"]:
    """Returns the positive items of `batch`, followed by its shared negatives."""
    negative_items = jax.random.randint(key, (BPR_NEGATIVE_COUNT,), 1, len(network.item_factors))
    return jnp.append(batch.positive_item, negative_items)


def _compute_loss(network: PairwiseNetwork, _: None, batch: _PairwiseBatch, key: PRNGKeyArray) -> Array:
    items = _sample_batch_items(network, batch, key)
    scores = jax.vmap(network, (0, 0, None))(batch.user, batch.history, items)
    return compute_bpr_loss(jnp.diag(scores), scores[:, -BPR_NEGATIVE_COUNT:])


def _get_embedding_tables(network: PairwiseNetwork) -> tuple[Array, ...]:
    tables = []
    if network.user_factors is not None:
        tables.append(network.user_factors)
    tables += [network.item_factors, network.item_biases]
    if isinstance(network.sequential_term, FPMCTransitionTerm):
        tables += [network.sequential_term.next_item_factors, network.sequential_term.previous_item_factors]
    return tuple(tables)


def _get_embedding_rows(
    network: PairwiseNetwork, _: None, batch: _PairwiseBatch, key: PRNGKeyArray
) -> tuple[Array, ...]:
    """Returns the rows that `_compute_loss` reads from each of `_get_embedding_tables`."""
    items = _sample_batch_items(network, batch, key)
    row_indices = []
    if network.user_factors is not None:
        row_indices.append(batch.user)
    row_indices += [jnp.append(items, batch.history), items]
    if isinstance(network.sequential_term, FPMCTransitionTerm):
        row_indices += [items, batch.history[:, 0]]
    return tuple(row_indices)


_SPARSE_EMBEDDINGS = SparseEmbeddingSpec(_get_embedding_tables, _get_embedding_rows)


def _sample_training_rows(
    data: TrainingData, history_length: int, max_rows: int, rng: np.random.Generator
) -> _PairwiseBatch:
    events = data.select_likes().events
    rows = np.sort(rng.permutation(events.row_count)[:max_rows])
    histories = collect_observations(data.catalogue, events, _get_liked_history, history_length, rows)
    return _PairwiseBatch(events.user[rows], histories, events.item[rows])


def _create_factors(rng: np.random.Generator, row_count: int, width: int) -> Array:
    return sample_normal_weights(rng, (row_count, width), 0.01)


def _create_network(
    catalogue: Catalogue,
    width: int,
    rng: np.random.Generator,
    sequential_term: SequentialTerm | None,
    *,
    has_user_factors: bool = True,
) -> PairwiseNetwork:
    user_factors = _create_factors(rng, catalogue.n_users, width) if has_user_factors else None
    item_factors = _create_factors(rng, catalogue.n_items, width)
    item_biases = sample_normal_weights(rng, (catalogue.n_items,), 0)
    return PairwiseNetwork(user_factors, item_factors, item_biases, sequential_term)


def create_bpr_network(catalogue: Catalogue, config: PairwiseConfig, rng: np.random.Generator) -> PairwiseNetwork:
    """Returns a BPR network of `config.width` for `catalogue`, with initial weights from `rng`."""
    return _create_network(catalogue, config.width, rng, None)


def create_fpmc_network(catalogue: Catalogue, config: PairwiseConfig, rng: np.random.Generator) -> PairwiseNetwork:
    """Returns an FPMC network of `config.width` for `catalogue`, with initial weights from `rng`."""
    previous_item_factors = _create_factors(rng, catalogue.n_items, config.width)
    next_item_factors = _create_factors(rng, catalogue.n_items, config.width)
    return _create_network(catalogue, config.width, rng, FPMCTransitionTerm(previous_item_factors, next_item_factors))


def create_dream_network(catalogue: Catalogue, config: PairwiseConfig, rng: np.random.Generator) -> PairwiseNetwork:
    """Returns a DREAM network of `config.width` for `catalogue`, with initial weights from `rng`."""
    recurrent_term = DREAMRecurrentTerm(GRU.initialize(rng, config.width, 0))
    return _create_network(catalogue, config.width, rng, recurrent_term, has_user_factors=False)


def create_rum_network(catalogue: Catalogue, config: RUMConfig, rng: np.random.Generator) -> PairwiseNetwork:
    """Returns a RUM network of `config.width` and `config.level` for `catalogue`, with initial weights from `rng`."""
    if config.level == "item":
        return _create_network(catalogue, config.width, rng, RUMItemMemory())
    key_layer = Dense.initialize(rng, config.width, RUM_MEMORY_SLOT_COUNT)
    write_layer = Dense.initialize(rng, config.width, 2 * config.width)
    return _create_network(catalogue, config.width, rng, RUMFeatureMemory(key_layer, write_layer))


def fit_pairwise[Config: PairwiseConfig](
    data: TrainingData,
    fit_context: FitContext,
    config: Config,
    create_network: Callable[[Catalogue, Config, np.random.Generator], PairwiseNetwork],
    label: str,
) -> FitResult:
    """Trains a `PairwiseScorer` with the BPR loss. A refit starts from new weights.

    Args:
        data: The events, of which only the likes are used.
        fit_context: A first fit stops early on its validation score, which determines the step count of a refit.
        config: The hyperparameters.
        create_network: Initialises the network, as `create_bpr_network` does.
        label: The model's name in progress messages.
    """
    if fit_context.previous_result is None:
        step_count = data.select_likes().compute_step_count(24 / config.batch, min_steps=256, max_steps=3000)
    else:
        # A refit takes more steps because its learning rate decays fully, whereas the first fit stopped early.
        step_count = fit_context.previous_result.hyperparameters["steps"] * 4 // 3 + 1
    initial_network = create_network(data.catalogue, config, fit_context.rng)
    training_rows = _sample_training_rows(data, config.history, step_count * config.batch, fit_context.rng)

    def build_scorer(network: PairwiseNetwork) -> PairwiseScorer:
        return PairwiseScorer(network, config.history)

    network, best_step_count = fit_by_gradient_descent(
        _compute_loss,
        initial_network,
        training_rows,
        TrainingSchedule(step_count, config.batch, config.learning_rate, config.weight_decay, validation_count=8),
        fit_context.rng,
        compute_validation_loss=fit_context.build_validation_loss(build_scorer),
        sparse_embeddings=_SPARSE_EMBEDDINGS,
        budget=fit_context.budget,
        label=f"Fitting {label}",
    )
    return FitResult(build_scorer(network), {"steps": best_step_count})
