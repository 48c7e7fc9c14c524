"""Pairs of non-negative 32-bit indices as single 64-bit keys, which sort and deduplicate faster than rows."""

import numpy as np
from jaxtyping import Int

from longplay.arrays import mark_group_starts


def pack_pairs(first: Int[np.ndarray, "..."], second: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
    """Returns keys that sort by `first` and then by `second`. The two arrays are broadcast."""
    return first.astype(np.int64) << 32 | second


def unpack_pairs(keys: Int[np.ndarray, " n"]) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """Returns the first and second indices of `keys`, which come from `pack_pairs`."""
    return keys >> 32, keys & (2**32 - 1)


def find_distinct_pairs(
    first: Int[np.ndarray, " n"], second: Int[np.ndarray, " n"]
) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
    """Returns the distinct pairs of `first` and `second`, in ascending order."""
    keys = np.sort(pack_pairs(first, second))
    return unpack_pairs(keys[mark_group_starts(keys)])
