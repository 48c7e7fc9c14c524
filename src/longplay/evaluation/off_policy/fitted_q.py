"""Fitted Q evaluation (Le et al., 2019), with additive random-effects models."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import get_positions_in_group
from longplay.evaluation.off_policy.estimators import Episodes, FloatColumn
from longplay.learning.random_effects import DesignBlocks, build_indicator_matrix, fit_random_effects

LOGGED_ACTION = 0
TARGET_ACTION = 1
FOLD_COUNT = 2
MIN_FEATURE_SCALE = 0.05


class ActionPairs(NamedTuple):
    """Each row's `LOGGED_ACTION` and `TARGET_ACTION`, as inputs of a Q-function."""

    items: Int[np.ndarray, "rows 2"]
    features: Float[np.ndarray, "rows 2 inputs"]

    def take(self, rows: np.ndarray) -> ActionPairs:
        """Returns the pairs at `rows`, which are indices or a mask."""
        return ActionPairs(self.items[rows], self.features[rows])


def run_fitted_q_evaluation(episodes: Episodes, actions: ActionPairs) -> tuple[FloatColumn, FloatColumn]:
    """Returns the Q-values of the logged and of the target `actions`, for each row of `episodes`.

    They are cross-fitted: a row's model is fitted on the other half of the users. Backward induction from the last
    step needs only one pass.
    """
    users, is_episode_start, rewards = episodes
    row_count = len(users)
    steps = get_positions_in_group(is_episode_start)
    has_next_step = ~np.r_[is_episode_start[1:], True]
    folds = np.unique(users, return_inverse=True)[1] % FOLD_COUNT
    item_codes = np.unique(actions.items, return_inverse=True)[1].reshape(-1, 2) + 1
    code_count = item_codes.max() + 1
    logged_features = actions.features[:, LOGGED_ACTION]
    features = (actions.features - logged_features.mean(axis=0)) / logged_features.std(axis=0).clip(MIN_FEATURE_SCALE)
    reward_scale = max(float(np.sqrt(np.mean(rewards**2))), 1e-9)

    def build_design(rows: np.ndarray, action: int) -> DesignBlocks:
        return {"item": build_indicator_matrix(item_codes[rows, action], code_count)}

    q_values = np.zeros((row_count, 2))
    for fold in range(FOLD_COUNT):
        fold_q_values = np.zeros((row_count, 2))
        for step in range(steps.max(), -1, -1):
            step_rows = np.flatnonzero(steps == step)
            training_rows = step_rows[folds[step_rows] != fold]
            if not len(training_rows):
                continue
            next_values = fold_q_values[(training_rows + 1) % row_count, TARGET_ACTION]
            targets = rewards[training_rows] / reward_scale + has_next_step[training_rows] * next_values
            design = build_design(training_rows, LOGGED_ACTION)
            training_features = features[training_rows, LOGGED_ACTION]
            q_function = fit_random_effects("real", targets, design, training_features, sweeps=3, use_ard=True)
            for action in (LOGGED_ACTION, TARGET_ACTION):
                fold_q_values[step_rows, action] = q_function.compute_linear_predictor(
                    build_design(step_rows, action), features[step_rows, action]
                )
        q_values[folds == fold] = reward_scale * fold_q_values[folds == fold]
    return q_values[:, LOGGED_ACTION], q_values[:, TARGET_ACTION]
