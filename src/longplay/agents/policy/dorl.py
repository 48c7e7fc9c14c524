"""The equations that DORL (Gao et al., SIGIR 2023) adds to A2C: an uncertainty penalty and an entropy bonus.

The method's other components are:

- the user model, an ensemble of Gaussian DeepFMs that predicts R and U: `longplay.scorers.deepfm`;
- the state tracker: `networks.compute_average_state`;
- the policy's loss: `actor_critic.compute_actor_critic_loss`.
"""

from typing import NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import Float, Int

from longplay.arrays import Array, Events

MAX_ENTROPY_LABELS = 4096
MAX_LABEL_COMBINATIONS = 2**25


def compute_penalised_reward(
    reward: Array, uncertainty: Array, entropy: Array, uncertainty_weight: Array, entropy_weight: Array
) -> Array:
    """Returns DORL's modified reward, `R - lambda_U * U + lambda_E * (H_1 + H_2)`, before its non-negative shift.

    Args:
        reward: R, the mean prediction of the ensemble's members.
        uncertainty: U, the largest variance among the members. The term in U is the uncertainty penalty.
        entropy: H_1 + H_2, from `EntropyBonus`.
        uncertainty_weight: lambda_U.
        entropy_weight: lambda_E. At 0 this is MOPO's reward, and with both weights at 0 it is MBPO's.
    """
    return reward - uncertainty_weight * uncertainty + entropy_weight * entropy


def compute_successor_entropies(
    contexts: Int[np.ndarray, " n"], successors: Int[np.ndarray, " n"], context_count: int
) -> Float[np.ndarray, " contexts"]:
    """Returns DORL's k-order entropy H_k for each of `context_count` contexts, as float16.

    It is the entropy of the `successors` that follow a value of `contexts`, divided by the logarithm of the number of
    distinct successors. A context with fewer than two distinct successors scores 1, as in the authors' implementation.
    """
    encoded_pairs, pair_counts = np.unique((contexts.astype(np.int64) << 32) | successors, return_counts=True)
    observed_contexts, context_indices, distinct_successor_counts = np.unique(
        encoded_pairs >> 32, return_inverse=True, return_counts=True
    )
    context_totals = np.bincount(context_indices, pair_counts)
    successor_probabilities = pair_counts / context_totals[context_indices]
    entropies = np.bincount(context_indices, scipy.special.entr(successor_probabilities))

    has_several_successors = distinct_successor_counts > 1
    max_entropies = np.log(distinct_successor_counts[has_several_successors])
    normalised_entropies = np.ones(context_count, np.float16)
    normalised_entropies[observed_contexts[has_several_successors]] = entropies[has_several_successors] / max_entropies
    return normalised_entropies


def _renumber_frequent_labels(events: Events, item_labels: Int[np.ndarray, "items labels"]) -> tuple[np.ndarray, int]:
    """Numbers the most frequent labels from 1, and maps the others to 0. Returns them and their count, including 0."""
    frequencies = np.bincount(item_labels[events.item].ravel(), minlength=item_labels.max() + 1)
    frequent_labels = np.argsort(-frequencies[1:], kind="stable")[:MAX_ENTROPY_LABELS] + 1
    new_labels = np.zeros(len(frequencies), np.int32)
    new_labels[frequent_labels] = np.arange(len(frequent_labels)) + 1
    return new_labels[item_labels], len(frequent_labels) + 1


def _compute_label_weights(labels: Int[Array, " labels"]) -> Float[Array, " labels"]:
    """Returns uniform weights over the non-zero `labels`, or over all of them if all are 0."""
    is_used = (labels > 0) | (labels == 0).all()
    return is_used / is_used.sum()


class EntropyBonus(NamedTuple):
    """DORL's entropy bonus (the paper's entropy penalty) H_1 + H_2, which measures the logging policy's diversity.

    The context of H_k is the sorted last k items, including the one just chosen. An item's labels are either the item
    itself or its tags, and the entropies of several labels are averaged.
    """

    item_labels: Int[Array, "items labels"]  # padded with 0
    first_order_entropy: Float[Array, " label_count"]
    second_order_entropy: Float[Array, "label_count label_count"]  # symmetric, because a context is sorted

    @classmethod
    def from_events(cls, events: Events, item_labels: Int[np.ndarray, "items labels"]) -> EntropyBonus:
        """Computes the entropies of `events` over `item_labels`, in which 0 is padding.

        A context with a label outside the `MAX_ENTROPY_LABELS` most frequent ones is treated as unobserved.
        """
        labels, label_count = _renumber_frequent_labels(events, item_labels)
        labels_per_item = labels.shape[1]

        def compute_entropies(rows: np.ndarray, contexts: np.ndarray, context_count: int) -> np.ndarray:
            # Successors keep their original labels, so that infrequent ones remain distinct.
            successors = item_labels[events.item[rows + 1]]
            contexts, successors = np.broadcast_arrays(contexts[:, :, None], successors[:, None])
            is_valid = (contexts > 0) & (successors > 0)
            return compute_successor_entropies(contexts[is_valid], successors[is_valid], context_count)

        # The events are subsampled if their combinations of labels would not fit in memory.
        stride = events.row_count * labels_per_item**3 // MAX_LABEL_COMBINATIONS + 1
        has_successor = ~events.get_last_event_mask()
        has_predecessor = ~events.get_first_event_mask()

        first_order_rows = np.flatnonzero(has_successor)[::stride]
        first_order_entropy = compute_entropies(first_order_rows, labels[events.item[first_order_rows]], label_count)

        second_order_rows = np.flatnonzero(has_successor & has_predecessor)[::stride]
        current_labels = labels[events.item[second_order_rows]][:, :, None]
        previous_labels = labels[events.item[second_order_rows - 1]][:, None]
        lower_labels = np.minimum(current_labels, previous_labels)
        upper_labels = np.maximum(current_labels, previous_labels)
        pair_contexts = (lower_labels * label_count + upper_labels) * (lower_labels > 0)
        pair_contexts = pair_contexts.reshape(len(second_order_rows), labels_per_item**2)
        pair_entropies = compute_entropies(second_order_rows, pair_contexts, label_count**2)
        upper_triangle = pair_entropies.reshape(label_count, label_count)  # the lower triangle has the default of 1
        second_order_entropy = np.minimum(upper_triangle, upper_triangle.T)
        return cls(*jax.device_put((labels, first_order_entropy, second_order_entropy)))

    def __call__(self, item: Array, previous_item: Array) -> Float[Array, ""]:
        """Returns H_1 + H_2 after `item`. At a visit's first step, `previous_item` is 0 and H_2 is omitted."""
        labels = self.item_labels[item]
        previous_labels = self.item_labels[previous_item]
        weights = _compute_label_weights(labels)
        previous_weights = _compute_label_weights(previous_labels)
        second_order = weights @ self.second_order_entropy[labels[:, None], previous_labels] @ previous_weights
        first_order = weights @ self.first_order_entropy[labels]
        return first_order + (previous_item > 0) * second_order
