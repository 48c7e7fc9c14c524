"""Assigns each user to the holdout, canary or live arm, by the hash of their id."""

import math

from sqlalchemy import ColumnElement

from longplay.serving.store.tables import hash_user_id, users_table
from longplay.settings import ServerSettings


def _to_unit_interval(hex_digest: str) -> float:
    return int(hex_digest[:8], 16) / 2**32


def assign_arm(key: str | None, canary_version: int | None, settings: ServerSettings) -> str:
    """Returns "holdout", "canary" or "live". The same arguments always give the same arm.

    Args:
        key: The hash of the user's id, or None for a request without one, which is always "live".
        canary_version: The canary's version number, or None. It salts the hash, so each canary gets other users.
        settings: Its `holdout` and `canary` are the shares of those arms.
    """
    if not key:
        return "live"
    if _to_unit_interval(key) < settings.holdout:
        return "holdout"
    if canary_version is not None and _to_unit_interval(hash_user_id(f"{canary_version}:{key}")) < settings.canary:
        return "canary"
    return "live"


def build_holdout_condition(holdout_share: float) -> ColumnElement[bool]:
    """Returns the SQL condition on `users_table` under which `assign_arm` gives "holdout" at `holdout_share`."""
    return users_table.c.key < f"{math.ceil(holdout_share * 2**32):08x}"
