"""The hyperparameter search that every system gets."""

from collections.abc import Callable
from typing import Any

type SearchGrid = dict[str, tuple]  # each setting's candidate values, starting with its default


def run_coordinate_search(compute_score: Callable[[dict[str, Any]], float], grid: SearchGrid) -> dict[str, Any]:
    """Returns the settings in `grid` that maximise `compute_score`, varying one at a time as Longplay does."""
    best_settings = {name: values[0] for name, values in grid.items()}
    if all(len(values) == 1 for values in grid.values()):
        return best_settings
    best_score = compute_score(best_settings)
    for name, values in grid.items():
        for value in values[1:]:
            settings = best_settings | {name: value}
            score = compute_score(settings)
            if score > best_score:
                best_settings = settings
                best_score = score
    return best_settings
