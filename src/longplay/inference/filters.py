"""A request's item filters as one mask over the catalogue, and the check that any item is available."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from longplay.errors import InputError
from longplay.logs.log import Log, format_timestamp


def check_availability(log: Log, seconds: float) -> None:
    """Raises `InputError` if no item of `log` is available at `seconds` since 1970."""
    available_from, available_until = log.availability_windows[1:].T
    is_expired = available_until <= seconds
    is_pending = ~is_expired & (available_from > seconds)
    if not (is_expired | is_pending).all():
        return
    causes = []
    if is_expired.any():
        last_expiry = format_timestamp(available_until[is_expired].max())
        causes.append(f"{is_expired.sum():,} have expired, the last at {last_expiry}")
    if is_pending.any():
        first_start = format_timestamp(available_from[is_pending].min())
        causes.append(f"{is_pending.sum():,} start later, the first at {first_start}")
    raise InputError(
        f"No item is available at {format_timestamp(seconds)}: {' and '.join(causes)}. Give the request's time with "
        "--at TIME (at= in Python), or update available_from and available_until with `train --from --items`."
    )


def _match_item_ids(log: Log, item_ids: Any) -> Bool[np.ndarray, " items"]:
    mask = np.zeros(log.items.size, bool)
    mask[log.items.encode(item_ids)] = True
    return mask


def _match_tags(log: Log, tag_names: Any) -> Bool[np.ndarray, " items"]:
    is_requested_tag = np.bincount(log.tags.encode_exact(tag_names), minlength=log.tags.size) > 0
    is_requested_tag[0] = False  # 0 encodes both an unknown tag and the padding of `item_tags`
    return np.any([is_requested_tag.take(column) for column in log.item_tags.T], axis=0)


def build_item_mask(
    log: Log, candidates: Any, exclude: Any, tags: Any, exclude_tags: Any
) -> Bool[np.ndarray, " items"] | None:
    """Returns a mask of the items of `log` that pass every filter, or None if all filters are None.

    An empty list matches no item, and an exclusion overrides an inclusion.

    Args:
        log: The log whose items and tags the filters name.
        candidates: The ids of the allowed items.
        exclude: The ids of excluded items.
        tags: An allowed item has at least one of these tags.
        exclude_tags: An item with any of these tags is excluded.
    """
    if all(item_filter is None for item_filter in (candidates, exclude, tags, exclude_tags)):
        return None
    mask = np.ones(log.items.size, bool)
    if candidates is not None:
        mask &= _match_item_ids(log, candidates)
    if tags is not None:
        mask &= _match_tags(log, tags)
    if exclude is not None:
        mask &= ~_match_item_ids(log, exclude)
    if exclude_tags is not None:
        mask &= ~_match_tags(log, exclude_tags)
    return mask
