"""The terms of the leave logit that do not depend on the item: those of the step, context, time and user."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from longplay.arrays import SparseMatrix
from longplay.learning.random_effects import build_indicator_matrix, fit_random_effects
from longplay.scorers.design_blocks import build_context_blocks, build_user_blocks, select_block_rows
from longplay.state.types import Catalogue
from longplay.user_model.controls import ControlVariables
from longplay.user_model.features import CURRENT_VISIT_FEATURE_COUNT, MAX_STEP_INDEX, EngagementRows


class LeaveBaseline(NamedTuple):
    """Additive effects on the leave logit."""

    user_effects: Float[np.ndarray, " users"]  # predicted from each user's features and exposure profile
    context_effects: list[Float[np.ndarray, " codes"]]  # one table for each context field
    row_logits: Float[np.ndarray, " rows"]  # each row's sum of user, context, time and page length effects


def build_step_block(steps: np.ndarray) -> SparseMatrix:
    """Returns the one-hot design block of `steps`, in which step `s` has column `s + 1`."""
    return build_indicator_matrix(steps + 1, MAX_STEP_INDEX + 2)


def _compute_exposure_profiles(
    catalogue: Catalogue, rows: EngagementRows, item_effects: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, "users profile"]:
    """Returns the mean topics and `item_effects` of each user's `rows`, centred on the log's mean and shrunk.

    If the logging policy showed some items to users who leave often, this feature absorbs the correlation, which would
    otherwise be attributed to those items.
    """
    topics = np.asarray(catalogue.topics)[rows.item]
    scaled_effects = item_effects / max(item_effects.std(), 1e-6) / 4
    exposures = np.column_stack([topics, scaled_effects])
    user_indicators = build_indicator_matrix(rows.user, catalogue.n_users).T
    exposure_sums = user_indicators @ (exposures - exposures.mean(0))
    row_counts = user_indicators.sum(1)[:, None]
    return (exposure_sums / (row_counts + 4)).astype(np.float32)


class LeaveDesign:
    """The item-independent design matrices of `rows`, whose users and contexts are described by `catalogue`."""

    def __init__(self, catalogue: Catalogue, rows: EngagementRows) -> None:
        self._catalogue = catalogue
        self._rows = rows
        self._user_blocks = build_user_blocks(catalogue)  # with one row for each user
        self._context_blocks = build_context_blocks(catalogue, rows.confounders.context)
        confounder_blocks = rows.confounders.build_blocks()
        self._time_and_page_blocks = {
            name: block for name, block in confounder_blocks.items() if name not in self._context_blocks
        }
        blocks = {
            "step": build_step_block(rows.step),
            **self._context_blocks,
            **self._time_and_page_blocks,
            **select_block_rows(self._user_blocks, rows.user),
        }
        # Features of earlier visits are not controls: conditional on the user's effect, they are only sampling noise.
        visit_features = np.column_stack([rows.is_liked, rows.history_features[:, :CURRENT_VISIT_FEATURE_COUNT]])
        self.controls = ControlVariables(
            family="binary",
            outcome=rows.outcomes.has_left.astype(np.float32),
            users=rows.user,
            blocks=blocks,
            dense_features=visit_features,
            groups=[rows.step, *rows.confounders.get_groups().values()],
        )

    def fit_baseline(self, item_effects: Float[np.ndarray, " rows"]) -> LeaveBaseline:
        """Fits the effects that the stay head uses at inference. `item_effects` are each row's, out of fold."""
        users = self._rows.user
        exposure_profiles = _compute_exposure_profiles(self._catalogue, self._rows, item_effects)
        # A user id does not generalise to new users, so the head represents a user by features, history and exposure.
        # A period has few visits, so its effect would leak each row's outcome into that row's inputs.
        blocks = {name: block for name, block in self.controls.blocks.items() if name not in ("user", "period")}
        dense_features = np.column_stack([exposure_profiles[users], self.controls.dense_features])
        fit = fit_random_effects("binary", self.controls.outcome, blocks, dense_features, sweeps=4)

        user_feature_blocks = {name: block for name, block in self._user_blocks.items() if name != "user"}
        exposure_weights = fit.dense_weights[: exposure_profiles.shape[1]]
        user_effects = fit.compute_linear_predictor(user_feature_blocks) + exposure_profiles @ exposure_weights

        # These are centred, so a forecast, which omits them, applies to the average time and page length.
        time_and_page_blocks = {name: blocks[name] for name in self._time_and_page_blocks if name in blocks}
        time_and_page_terms = fit.compute_linear_predictor(time_and_page_blocks)
        time_and_page_terms = time_and_page_terms - time_and_page_terms.mean()

        context_terms = fit.compute_linear_predictor(self._context_blocks)
        return LeaveBaseline(
            user_effects=user_effects,
            context_effects=[fit.block_effects[name] for name in self._context_blocks],
            row_logits=user_effects[users] + context_terms + time_and_page_terms,
        )
