"""The gradient-descent loop: compiled rounds of AdamW steps, with early stopping on a validation loss.

Optax is imported inside the functions that use it, because inference imports this module and does not need Optax.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from numpy.random import Generator

from longplay.arrays import Array
from longplay.backend.devices import replicate_tree, shard_batch
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import track_progress

# (network, constants, batch, key) -> the batch's mean loss.
LossFunction = Callable[[Any, Any, Any, PRNGKeyArray], Array]
STEPS_PER_ROUND = 32  # a round is one compiled call
SPARSE_UPDATE_MIN_WEIGHTS = 2**20  # embedding tables with more weights in total get sparse updates
WARMUP_STEP_COUNT = 10
DECAY_START_PERCENT = 52  # of the steps
FINAL_LEARNING_RATE_FRACTION = 0.04  # of the peak
MAX_VALIDATIONS_WITHOUT_IMPROVEMENT = 2


class TrainingSchedule(NamedTuple):
    """The hyperparameters of `fit_by_gradient_descent`."""

    step_count: int  # rounded up to a multiple of `STEPS_PER_ROUND`
    batch_size: int
    learning_rate: float  # the peak, between the warm-up and the decay
    weight_decay: float = 0.0  # decoupled, as in AdamW
    validation_count: int = 6  # the maximum number of validations during training


class SparseEmbeddingSpec(NamedTuple):
    """Locates a network's embedding tables, and the rows of each that the loss reads for a batch."""

    get_tables: Callable[[Any], tuple[Array, ...]]  # takes the network
    get_row_indices: Callable[[Any, Any, Any, PRNGKeyArray], tuple[Array, ...]]  # takes the loss function's arguments


class GatheredEmbeddingTable(eqx.Module):
    """Some rows of an embedding table, which a loss function indexes as if they were the whole table."""

    row_indices: Int[Array, " n"]  # ascending
    values: Float[Array, "n ..."]
    table_row_count: int = eqx.field(static=True)

    def __getitem__(self, rows: Int[Array, "..."]) -> Array:
        return self.values[jnp.searchsorted(self.row_indices, rows, method="scan_unrolled")]

    def __len__(self) -> int:
        return self.table_row_count


class _RoundInputs(NamedTuple):
    """The inputs that a round does not modify. Numbers are arrays, so that a new value needs no recompilation."""

    loss_function: LossFunction
    sparse_embeddings: SparseEmbeddingSpec | None
    constants: Any
    batches: Any
    step_count: Int[Array, ""]
    learning_rates: Float[Array, " steps"]
    weight_decay: Float[Array, ""]
    seed: Int[Array, ""]


def _create_adamw(learning_rate: Array, weight_decay: Array) -> Any:
    """Returns Optax's AdamW. Its state is a tuple whose first element has Adam's moments and step count."""
    import optax

    return optax.adamw(learning_rate, b2=0.99, weight_decay=weight_decay)


def initialize_optimizer_state(network: Any) -> Any:
    """Returns the initial optimizer state for `network`. NumPy creates its zeros, so that nothing is compiled."""
    optimizer = _create_adamw(learning_rate=0.0, weight_decay=0.0)  # the state does not depend on these values
    state_shapes = jax.eval_shape(optimizer.init, network)
    return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), state_shapes)


def apply_adam_step[Network](
    network: Network, optimizer_state: Any, gradients: Network, learning_rate: Array, weight_decay: Array = 0.0
) -> tuple[Network, Any]:
    """Returns `network` and `optimizer_state` after one AdamW step along `gradients`.

    `learning_rate` and `weight_decay` are scalars, and may be traced.
    """
    import optax

    optimizer = _create_adamw(learning_rate, weight_decay)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, network)
    return optax.apply_updates(network, updates), optimizer_state


def _gather_rows(row_indices: Array, table: Array) -> Array:
    return table[row_indices]


def _wrap_rows(row_indices: Array, rows: Array, table: Array) -> GatheredEmbeddingTable:
    return GatheredEmbeddingTable(row_indices, rows, len(table))


def _scatter_rows(row_indices: Array, rows: Array, table: Array) -> Array:
    # The loss reads only the first copy of a repeated row, so the others get an out-of-range index and are dropped.
    is_duplicate = jnp.append(False, row_indices[1:] == row_indices[:-1])
    return table.at[jnp.where(is_duplicate, len(table), row_indices)].set(rows, mode="drop")


def _apply_sparse_adam_step[Network](
    loss_function: LossFunction,
    sparse_embeddings: SparseEmbeddingSpec,
    network: Network,
    optimizer_state: Any,
    loss_arguments: tuple,
    learning_rate: Array,
    weight_decay: Array,
) -> tuple[Network, Any]:
    """Applies one step of lazy Adam: an embedding row that the batch does not read keeps its weights and moments."""
    get_tables = sparse_embeddings.get_tables
    unsorted_indices = sparse_embeddings.get_row_indices(network, *loss_arguments)
    row_indices = [jnp.sort(indices.ravel()) for indices in unsorted_indices]

    def map_tables(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
        """Replaces each table of `tree` with `function(its row indices, the table, that table of each other tree)`."""
        tables_by_tree = map(get_tables, (tree, *other_trees))
        new_tables = tuple(map(function, row_indices, *tables_by_tree, strict=True))
        return eqx.tree_at(get_tables, tree, new_tables)

    def compute_gathered_loss(gathered_network: Network) -> Array:
        return loss_function(map_tables(_wrap_rows, gathered_network, network), *loss_arguments)

    def map_moment_tables(function: Callable[..., Any], state: tuple, *other_states: tuple) -> tuple:
        """Applies `map_tables` to both of Adam's moments in the optimizer `state`."""
        adam_state, *transform_states = state
        adam_state = adam_state._replace(
            mu=map_tables(function, adam_state.mu, *(other_state[0].mu for other_state in other_states)),
            nu=map_tables(function, adam_state.nu, *(other_state[0].nu for other_state in other_states)),
        )
        return adam_state, *transform_states

    gathered_network = map_tables(_gather_rows, network)
    gathered_state = map_moment_tables(_gather_rows, optimizer_state)
    gradients = jax.grad(compute_gathered_loss)(gathered_network)
    gathered_network, gathered_state = apply_adam_step(
        gathered_network, gathered_state, gradients, learning_rate, weight_decay
    )
    updated_network = map_tables(_scatter_rows, gathered_network, network)
    updated_state = map_moment_tables(_scatter_rows, gathered_state, optimizer_state)
    return updated_network, updated_state


def _run_round(inputs: _RoundInputs, network: Any, optimizer_state: Any) -> tuple:
    keys = jax.random.split(jax.random.key(inputs.seed), STEPS_PER_ROUND)

    def apply_step(step_index: Array, carry: tuple) -> tuple:
        network, optimizer_state = carry
        batch = jax.tree.map(lambda leaf: leaf[step_index], inputs.batches)
        loss_arguments = (inputs.constants, batch, keys[step_index])
        learning_rate = inputs.learning_rates[step_index]
        if inputs.sparse_embeddings is not None:
            return _apply_sparse_adam_step(
                inputs.loss_function,
                inputs.sparse_embeddings,
                network,
                optimizer_state,
                loss_arguments,
                learning_rate,
                inputs.weight_decay,
            )
        gradients = jax.grad(inputs.loss_function)(network, *loss_arguments)
        return apply_adam_step(network, optimizer_state, gradients, learning_rate, inputs.weight_decay)

    return jax.lax.fori_loop(0, inputs.step_count, apply_step, (network, optimizer_state))


_run_round_on_copy = eqx.filter_jit(_run_round)
_run_round_in_place = eqx.filter_jit(_run_round, donate="all-except-first")


def _pad_to_round(array: np.ndarray) -> np.ndarray:
    """Pads the first axis of `array` to `STEPS_PER_ROUND`, so that a short round needs no separate compilation."""
    if len(array) == STEPS_PER_ROUND:
        return array
    pad_widths = [(0, 0)] * array.ndim
    pad_widths[0] = (0, STEPS_PER_ROUND - len(array))
    return np.pad(array, pad_widths)


def run_optimizer_steps[Network](
    loss_function: LossFunction,
    network: Network,
    optimizer_state: Any,
    constants: Any,
    batches: Any,
    learning_rates: Array,
    weight_decay: float,
    rng: Generator,
    sparse_embeddings: SparseEmbeddingSpec | None = None,
) -> tuple[Network, Any]:
    """Runs up to `STEPS_PER_ROUND` AdamW steps in one compiled call.

    Args:
        loss_function: The function to minimise.
        network: The tree of weights.
        optimizer_state: From `initialize_optimizer_state` or from the previous call.
        constants: The second argument of `loss_function`, which is not trained.
        batches: A tree of arrays of shape [steps, batch size, ...].
        learning_rates: One for each step.
        weight_decay: The decoupled weight decay.
        rng: Seeds the random keys of `loss_function`.
        sparse_embeddings: Enables sparse updates. `network` and `optimizer_state` are then updated in place, and the
            caller must not use them again.

    Returns:
        The updated network and optimizer state.
    """
    inputs = _RoundInputs(
        loss_function=loss_function,
        sparse_embeddings=sparse_embeddings,
        constants=constants,
        batches=shard_batch(jax.tree.map(_pad_to_round, batches), axis=1),
        step_count=np.array(len(learning_rates), np.int32),
        learning_rates=_pad_to_round(np.asarray(learning_rates, np.float32)),
        weight_decay=np.array(weight_decay, np.float32),
        seed=np.array(rng.integers(2**31), np.int32),
    )
    run_round = _run_round_on_copy if sparse_embeddings is None else _run_round_in_place
    network, optimizer_state = replicate_tree((network, optimizer_state))
    return jax.block_until_ready(run_round(inputs, network, optimizer_state))


@jax.jit
def polyak_update[Network](target_network: Network, online_network: Network, step_size: Array) -> Network:
    """Returns the Polyak average `step_size * online_network + (1 - step_size) * target_network`."""
    import optax

    return optax.incremental_update(online_network, target_network, step_size)


@jax.jit  # the arguments are traced and the output has a fixed shape, so all schedules share one compilation
def _compute_learning_rates(
    peak_learning_rate: Array, round_index: Array, round_count: Array
) -> Float[Array, " steps"]:
    """Returns the rate of each step of one round, on a schedule of linear warm-up, constant peak and linear decay."""
    import optax

    warmup_schedule = optax.linear_schedule(0.0, peak_learning_rate, transition_steps=WARMUP_STEP_COUNT)
    # Optax needs a static duration, so the decay is a function of the percentage of all steps.
    decay_schedule = optax.linear_schedule(
        1.0,
        FINAL_LEARNING_RATE_FRACTION,
        transition_steps=100 - DECAY_START_PERCENT,
        transition_begin=DECAY_START_PERCENT,
    )
    step_numbers = round_index * STEPS_PER_ROUND + jnp.arange(1, STEPS_PER_ROUND + 1)
    step_percentages = step_numbers / (round_count * STEPS_PER_ROUND) * 100
    return warmup_schedule(step_numbers) * decay_schedule(step_percentages)


def _iterate_round_batches(rows: Any, batch_size: int, rng: Generator) -> Iterator[Any]:
    """Yields each round's batches, of shape [STEPS_PER_ROUND, batch_size, ...], from shuffled epochs of `rows`."""
    row_count = len(jax.tree.leaves(rows)[0])
    rows_per_round = STEPS_PER_ROUND * batch_size
    pending_indices = np.zeros(0, int)
    while True:
        if len(pending_indices) < rows_per_round:
            epochs = [rng.permutation(row_count) for _ in range(rows_per_round // row_count + 1)]
            pending_indices = np.concatenate([pending_indices, *epochs])
        batch_indices = pending_indices[:rows_per_round].reshape(STEPS_PER_ROUND, -1)
        pending_indices = pending_indices[rows_per_round:]
        yield jax.tree.map(lambda leaf: leaf[batch_indices], rows)


def _has_large_tables(network: Any, sparse_embeddings: SparseEmbeddingSpec) -> bool:
    return sum(table.size for table in sparse_embeddings.get_tables(network)) > SPARSE_UPDATE_MIN_WEIGHTS


def fit_by_gradient_descent[Network](
    loss_function: LossFunction,
    network: Network,
    rows: Any,
    schedule: TrainingSchedule,
    rng: Generator,
    *,
    constants: Any = None,
    compute_validation_loss: Callable[[Network], float] | None = None,
    sparse_embeddings: SparseEmbeddingSpec | None = None,
    budget: TimeBudget,
    label: str,
) -> tuple[Network, int]:
    """Minimises `loss_function` with minibatch AdamW.

    Args:
        loss_function: The function to minimise.
        network: The tree of initial weights, which is not modified.
        rows: The training examples, as a tree of arrays with the examples on the first axis.
        schedule: The hyperparameters.
        rng: Shuffles `rows`, and seeds the random keys of `loss_function`.
        constants: The second argument of `loss_function`, which is not trained.
        compute_validation_loss: Computes a network's validation loss. Training stops after two consecutive
            validations without improvement.
        sparse_embeddings: The embedding tables, which get sparse updates if they exceed `SPARSE_UPDATE_MIN_WEIGHTS`.
        budget: Training stops after the round in which it expires.
        label: The description of the progress bar.

    Returns:
        The network with the lowest validation loss, which may be the initial one, and its step count. Without
        `compute_validation_loss` it is the latest network. A network with a non-finite weight is never returned.
    """
    round_count = math.ceil(schedule.step_count / STEPS_PER_ROUND)
    rounds_per_validation = math.ceil(round_count / schedule.validation_count)
    peak_learning_rate = np.float32(schedule.learning_rate)
    round_batches = _iterate_round_batches(rows, schedule.batch_size, rng)
    if sparse_embeddings is not None and not _has_large_tables(network, sparse_embeddings):
        sparse_embeddings = None

    def copy_if_updated_in_place(network: Network) -> Network:
        return network if sparse_embeddings is None else jax.device_put(network, may_alias=False)

    best_network = network
    best_step_count = 0
    best_loss = np.inf if compute_validation_loss is None else compute_validation_loss(network)
    validations_without_improvement = 0
    network = copy_if_updated_in_place(network)
    optimizer_state = initialize_optimizer_state(network)
    constants = replicate_tree(constants)

    for round_index in track_progress(range(round_count), label):
        network, optimizer_state = run_optimizer_steps(
            loss_function,
            network,
            optimizer_state,
            constants,
            next(round_batches),
            _compute_learning_rates(peak_learning_rate, round_index, round_count),
            schedule.weight_decay,
            rng,
            sparse_embeddings,
        )
        remaining_round_count = round_count - 1 - round_index
        is_last_round = remaining_round_count == 0 or budget.remaining_seconds <= 0
        if not is_last_round and remaining_round_count % rounds_per_validation != 0:
            continue
        if not is_finite(network):
            break
        # Without a validation loss, a later round always counts as an improvement.
        validation_loss = -round_index if compute_validation_loss is None else compute_validation_loss(network)
        if validation_loss < best_loss:
            best_network = network if is_last_round else copy_if_updated_in_place(network)
            best_step_count = (round_index + 1) * STEPS_PER_ROUND
            best_loss = validation_loss
            validations_without_improvement = 0
        else:
            validations_without_improvement += 1
        if is_last_round or validations_without_improvement == MAX_VALIDATIONS_WITHOUT_IMPROVEMENT:
            break
    return best_network, best_step_count


def is_finite(tree: Any) -> bool:
    """Returns whether all floating-point arrays in `tree` are free of NaN and infinity."""
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree) if eqx.is_inexact_array(leaf))
