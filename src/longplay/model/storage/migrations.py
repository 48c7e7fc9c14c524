"""Migrates the encoded structure of a stored model from an earlier format version to the current one."""

from typing import Any

import numpy as np


def _migrate_to_version_2(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 2's states hold the minute of the request. Each request overwrites it, so any value is valid."""
    _, state_fields = fields["states"]
    _, step_array_name = state_fields["step"]
    arrays["minute"] = np.zeros_like(arrays[step_array_name])
    state_fields["minute"] = ["numpy", "minute"]


def _migrate_to_version_3(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 3's new fields all have defaults. Earlier models did not filter bots, so they keep that behaviour."""
    _, log_fields = fields["log"]
    _, settings_fields = log_fields["settings"]
    settings_fields["bots"] = "keep"


def _migrate_to_version_4(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 4 may hold an index, hyperparameters, and only some users' states. All three are optional."""


def _migrate_to_version_5(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 5's new fields all have defaults, under which an earlier model's behaviour is unchanged."""


def _migrate_to_version_6(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 6's catalogue may hold item states. An earlier ranker has its own counters as of the end of training."""


def _migrate_to_version_7(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 7's new fields all have defaults, under which an earlier model's behaviour is unchanged."""


def _migrate_to_version_8(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 8's new fields all have defaults, under which an earlier model's behaviour is unchanged."""


FORMAT_MIGRATIONS = (
    _migrate_to_version_2,
    _migrate_to_version_3,
    _migrate_to_version_4,
    _migrate_to_version_5,
    _migrate_to_version_6,
    _migrate_to_version_7,
    _migrate_to_version_8,
)


def migrate_structure(structure: Any, arrays: dict[str, np.ndarray], version: int) -> Any:
    """Migrates `structure` and `arrays` in place from the format `version`, and returns `structure`."""
    for migrate in FORMAT_MIGRATIONS[version - 1 :]:
        migrate(structure[1], arrays)
    return structure
