"""Reindexes the item or user axis of a model's arrays. An axis is identified by its name in a shape annotation."""

import annotationlib
import dataclasses
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

type EntityAxis = Literal["items", "users"]


class RowAverages(NamedTuple):
    """Rows of a reindexed array that are each the mean of several rows of the original."""

    target_rows: Int[np.ndarray, " n"]
    source_rows: Int[np.ndarray, "n sources"]


@cache
def find_axis_positions(record_type: type, axis: EntityAxis) -> dict[str, int]:
    """Maps each field of `record_type` whose annotated shape has `axis` to the position of that axis."""
    annotations: dict[str, Any] = {}
    for base in reversed(record_type.__mro__):
        annotations |= annotationlib.get_annotations(base)
    positions = {}
    for name, annotation in annotations.items():
        for option in (annotation, *typing.get_args(annotation)):
            shape = getattr(option, "dim_str", "").split()
            if axis in shape:
                positions[name] = shape.index(axis)
    return positions


def _map_records[T](tree: T, axis: EntityAxis, transform: Callable[[dict[str, Any], dict[str, int]], dict]) -> T:
    """Replaces the arrays that have `axis` in each record of `tree` by `transform(arrays, axis positions)`."""
    node: Any = tree
    if isinstance(node, dict):
        return typing.cast(T, {name: _map_records(value, axis, transform) for name, value in node.items()})
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
    elif hasattr(node, "_fields"):
        names = node._fields
    else:
        return tree
    record_type: Any = type(node)
    positions = find_axis_positions(record_type, axis)
    arrays = {}
    fields = {}
    for name in names:
        value = getattr(node, name)
        if value is None or name not in positions:
            fields[name] = _map_records(value, axis, transform)
        else:
            arrays[name] = np.asarray(value)
    for name, array in transform(arrays, positions).items():
        fields[name] = array if isinstance(getattr(node, name), np.ndarray) else jax.device_put(array)
    return record_type(**fields)


def reindex_axis[T](
    tree: T, axis: EntityAxis, rows: Int[np.ndarray, " n"], averaged_rows: RowAverages | None = None
) -> T:
    """Returns `tree` with `rows` taken along `axis` of each array. An index past the end takes row 0.

    `averaged_rows` overrides some of the result's rows, in each record whose arrays on `axis` are all floating-point.
    Where a record has codes, its weights belong to them, and cannot be averaged.
    """

    def reindex_arrays(arrays: dict[str, np.ndarray], positions: dict[str, int]) -> dict[str, np.ndarray]:
        is_averaged = all(np.issubdtype(array.dtype, np.floating) for array in arrays.values())
        results = {}
        for name, array in arrays.items():
            position = positions[name]
            results[name] = np.take(array, np.where(rows < array.shape[position], rows, 0), position)
            if is_averaged and averaged_rows is not None:
                means = np.moveaxis(array, position, 0)[averaged_rows.source_rows].mean(1)
                np.moveaxis(results[name], position, 0)[averaged_rows.target_rows] = means
        return results

    return _map_records(tree, axis, reindex_arrays)
