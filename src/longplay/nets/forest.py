"""An ensemble of regression trees as arrays, so that JAX evaluates it and a model file stores it without code."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array


class Forest(eqx.Module):
    """The sum of complete binary trees of equal depth. The children of node `i` are nodes `2i + 1` and `2i + 2`.

    Attributes:
        split_features: The feature that each internal node tests.
        thresholds: A feature above its node's threshold selects the second child.
        leaf_values: The output of each leaf.
    """

    split_features: Int[Array, "trees nodes"]
    thresholds: Float[Array, "trees nodes"]
    leaf_values: Float[Array, "trees nodes+1"]

    @classmethod
    def from_lightgbm(cls, trees: Sequence[dict[str, Any]], depth: int) -> Forest:
        """Converts the "tree_info" of LightGBM's `dump_model`, which must have only numerical splits.

        `trees` are at most `depth` levels deep.
        """
        tree_count = len(trees)
        node_count = 2**depth - 1
        split_features = np.zeros((tree_count, node_count), np.int32)
        thresholds = np.full((tree_count, node_count), np.finfo(np.float32).max, np.float32)
        leaf_values = np.zeros((tree_count, node_count + 1), np.float32)
        pending_nodes = [(tree_index, 0, tree["tree_structure"]) for tree_index, tree in enumerate(trees)]
        while pending_nodes:
            tree_index, node_index, node = pending_nodes.pop()
            if node_index >= node_count:
                leaf_values[tree_index, node_index - node_count] = node["leaf_value"]
            elif "leaf_value" in node:  # a leaf above the last level; the default threshold leads to its first child
                pending_nodes.append((tree_index, 2 * node_index + 1, node))
            else:
                split_features[tree_index, node_index] = node["split_feature"]
                thresholds[tree_index, node_index] = _round_down_to_float32(node["threshold"])
                pending_nodes.append((tree_index, 2 * node_index + 1, node["left_child"]))
                pending_nodes.append((tree_index, 2 * node_index + 2, node["right_child"]))
        return cls(*jax.device_put((split_features, thresholds, leaf_values)))

    def __call__(self, features: Float[Array, "n features"]) -> Float[Array, " n"]:
        """Returns the sum of the trees' outputs for each row of `features`."""
        node_count = self.thresholds.shape[1]
        feature_rows = features.T

        def add_tree(total: Array, tree: Forest) -> tuple[Array, None]:
            # Evaluating every node vectorises over the rows, and is several times as fast as following each row's path.
            def evaluate_node(node: int) -> Array:
                if node >= node_count:
                    return tree.leaf_values[node - node_count]
                values = jax.lax.dynamic_index_in_dim(
                    feature_rows, tree.split_features[node], keepdims=False, allow_negative_indices=False
                )
                is_above = values > tree.thresholds[node]
                return jnp.where(is_above, evaluate_node(2 * node + 2), evaluate_node(2 * node + 1))

            return total + evaluate_node(0), None

        total, _ = jax.lax.scan(add_tree, jnp.zeros(len(features)), self)
        return total


def _round_down_to_float32(threshold: float) -> np.float32:
    """Rounding to the nearest value could move a float32 feature to the other side of `threshold`."""
    rounded_threshold = np.float32(threshold)
    if float(rounded_threshold) > threshold:
        return np.nextafter(rounded_threshold, np.float32(-np.inf))
    return rounded_threshold
