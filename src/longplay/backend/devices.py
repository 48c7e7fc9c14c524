"""Data parallelism over the local devices. JAX partitions each compiled function as its inputs are sharded."""

from functools import cache
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_BATCH_AXIS_NAME = "batch"


@cache
def _get_mesh() -> Mesh:
    return Mesh(jax.local_devices(), (_BATCH_AXIS_NAME,))


def _shard_arrays[T](tree: T, *axis_names: str | None) -> T:
    mesh = _get_mesh()
    if mesh.size == 1:
        return tree
    sharding = NamedSharding(mesh, PartitionSpec(*axis_names))

    def shard_leaf(leaf: Any) -> Any:
        return jax.device_put(leaf, sharding) if eqx.is_array(leaf) else leaf

    return jax.tree.map(shard_leaf, tree)


def replicate_tree[T](tree: T) -> T:
    """Returns `tree` with a copy of its arrays on each device."""
    return _shard_arrays(tree)


def shard_batch[T](batch: T, axis: int = 0) -> T:
    """Splits `batch` equally among the devices along `axis`, or replicates it if that axis is not divisible."""
    batch_size = jax.tree.leaves(batch)[0].shape[axis]
    if batch_size % _get_mesh().size:
        return replicate_tree(batch)
    leading_axes = [None] * axis
    return _shard_arrays(batch, *leading_axes, _BATCH_AXIS_NAME)
