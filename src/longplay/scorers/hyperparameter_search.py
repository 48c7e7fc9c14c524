"""Coordinate search over a scorer's hyperparameters."""

from collections.abc import Callable

from longplay.scorers.base import FitContext, Scorer


def search_hyperparameters(
    fit_context: FitContext, build_scorer: Callable[..., Scorer], **grids: tuple[float, ...]
) -> dict[str, float]:
    """Maximises the validation score over one hyperparameter at a time, until the time budget expires.

    Args:
        fit_context: Provides the validation score and the time budget.
        build_scorer: Builds a scorer from the hyperparameters, which it receives as keyword arguments.
        **grids: The values to try for each hyperparameter, starting with its default.

    Returns:
        The best value of each hyperparameter. A refit gets the values of the previous fit, and a first fit without
        validation data gets the defaults.
    """
    if fit_context.previous_result is not None:
        return {name: fit_context.previous_result.hyperparameters[name] for name in grids}
    best_values = {name: grid[0] for name, grid in grids.items()}
    if fit_context.compute_validation_score is None:
        return best_values

    best_score = fit_context.compute_validation_score(build_scorer(**best_values))
    for name, grid in grids.items():
        for value in grid[1:]:
            if fit_context.budget.remaining_seconds <= 0:
                return best_values
            trial_values = best_values | {name: value}
            trial_score = fit_context.compute_validation_score(build_scorer(**trial_values))
            if trial_score > best_score:
                best_values = trial_values
                best_score = trial_score
    return best_values
