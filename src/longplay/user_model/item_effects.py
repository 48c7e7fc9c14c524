"""Each item's additive effect on the leave logit, estimated within users, steps, times and contexts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array, SparseMatrix
from longplay.learning.random_effects import build_indicator_matrix, cross_fit_random_effects
from longplay.nets.layers import to_device_float32
from longplay.scorers.design_blocks import build_item_blocks, select_block_rows
from longplay.state.types import Catalogue
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT, ControlVariables
from longplay.user_model.features import EngagementRows

# A segment is the users who share a value of a low-cardinality user feature. Each segment has separate tag effects.
MAX_SEGMENTS_PER_FEATURE = 16
MAX_SEGMENT_FEATURES = 6
# Group 0 has no effects, this group is the events that repeat a tag, and each later group is a segment.
REPEATED_TAG_GROUP = 1


class ItemLeaveEffects(eqx.Module):
    """Each ensemble member's random effects of items on the leave logit."""

    item_effects: Float[Array, "members items"]  # the sum of the effects of the item's tags, features and id
    posterior_variances: Float[Array, "members items"]  # of the effect of the item's id
    tag_effects_by_group: Float[Array, "members groups tags"]
    user_segments: Int[Array, "users features"]  # the group index of each of the user's segments

    def __call__(
        self, catalogue: Catalogue, user: Array, items: Array, is_tag_repeat: Array
    ) -> Float[Array, "members candidates 2"]:
        """Returns the effect of each of `items` of `catalogue` on `user`, and its posterior standard deviation.

        `is_tag_repeat` is 1 for each item that shares a tag with a recent item of the visit, and otherwise 0.
        """
        tags = catalogue.tags[items]
        user_tag_effects = self.tag_effects_by_group[:, self.user_segments[user]].sum(1)
        segment_effects = user_tag_effects[:, tags].sum(-1)
        effects = self.item_effects[:, items] + segment_effects
        repeat_effects = self.tag_effects_by_group[:, REPEATED_TAG_GROUP][:, tags].sum(-1)
        effects = effects + is_tag_repeat * repeat_effects
        standard_deviations = jnp.sqrt(self.posterior_variances[:, items])
        return jnp.stack([effects, standard_deviations], -1)

    def predict_out_of_fold(self, catalogue: Catalogue, rows: EngagementRows) -> Float[np.ndarray, "rows 2"]:
        """Returns the effect of the item of `catalogue` in each of `rows`, and its posterior standard deviation.

        Each row is predicted by the member that was fitted without the row's user.
        """
        tag_effects = np.asarray(self.tag_effects_by_group)
        tags = np.asarray(catalogue.tags)[rows.item]
        member_indices = rows.fold[:, None]
        is_tag_repeat = rows.pair_features[:, 0]
        repeat_effects = tag_effects[member_indices, REPEATED_TAG_GROUP, tags].sum(1)
        effects = np.asarray(self.item_effects)[rows.fold, rows.item] + is_tag_repeat * repeat_effects
        for segments in np.asarray(self.user_segments)[rows.user].T:
            effects += tag_effects[member_indices, segments[:, None], tags].sum(1)
        variances = np.asarray(self.posterior_variances)[rows.fold, rows.item]
        return np.column_stack([effects, np.sqrt(variances)])


def _assign_user_segments(catalogue: Catalogue) -> tuple[Int[np.ndarray, "users features"], int]:
    """Returns the group index of each segment of each user of `catalogue`, and the total number of groups."""
    cardinalities = [field.cardinality for field in catalogue.user_fields]
    field_indices = [index for index, count in enumerate(cardinalities) if count <= MAX_SEGMENTS_PER_FEATURE]
    field_indices = field_indices[:MAX_SEGMENT_FEATURES]
    segment_counts = [cardinalities[index] for index in field_indices]
    group_offsets = REPEATED_TAG_GROUP + 1 + np.cumsum([0, *segment_counts])
    user_segments = np.asarray(catalogue.user_codes)[:, field_indices] + group_offsets[:-1]
    return user_segments.astype(np.int32), group_offsets[-1]


def _build_tag_interaction_blocks(
    catalogue: Catalogue, rows: EngagementRows, user_segments: np.ndarray, group_count: int
) -> dict[str, SparseMatrix]:
    """Returns design blocks that cross the tags of `rows` with tag repeats, and with each column of `user_segments`.

    Every block has one column for each combination of the `group_count` groups and the tags of `catalogue`.
    """
    tags = np.asarray(catalogue.tags)[rows.item]
    repeat_groups = REPEATED_TAG_GROUP * rows.pair_features[:, 0].astype(int)
    blocks = {}
    for index, groups in enumerate([repeat_groups, *user_segments[rows.user].T]):
        has_effect = (tags > 0) & (groups[:, None] > 0)
        codes = (groups[:, None] * catalogue.n_tags + tags) * has_effect
        blocks[f"tag by group {index}"] = build_indicator_matrix(codes, group_count * catalogue.n_tags)
    return blocks


def fit_item_leave_effects(catalogue: Catalogue, rows: EngagementRows, controls: ControlVariables) -> ItemLeaveEffects:
    """Cross-fits the leave effects of the items of `catalogue` on `rows`, adjusted for `controls`."""
    user_segments, group_count = _assign_user_segments(catalogue)
    interaction_blocks = _build_tag_interaction_blocks(catalogue, rows, user_segments, group_count)
    item_blocks = build_item_blocks(catalogue)
    blocks = select_block_rows(item_blocks, rows.item) | interaction_blocks
    full_fit = controls.fit_with_items(controls.fit_baseline(), blocks)
    control_terms = full_fit.compute_linear_predictor(controls.blocks, controls.dense_features) - full_fit.intercept
    member_fits = cross_fit_random_effects(
        "binary",
        controls.outcome,
        blocks,
        rows.fold,
        ENGAGEMENT_MEMBER_COUNT,
        full_fit,
        refit=blocks,
        offset=control_terms,
    )

    item_effects = []
    posterior_variances = []
    tag_effects = []
    for fit in member_fits:
        item_effects.append(fit.compute_linear_predictor(item_blocks))
        posterior_variances.append(fit.posterior_variances["item"])
        interaction_effects = np.sum([fit.block_effects[name] for name in interaction_blocks], 0)
        tag_effects.append(interaction_effects.reshape(group_count, catalogue.n_tags))
    return ItemLeaveEffects(
        item_effects=to_device_float32(np.stack(item_effects)),
        posterior_variances=to_device_float32(np.stack(posterior_variances)),
        tag_effects_by_group=to_device_float32(np.stack(tag_effects)),
        user_segments=jax.device_put(user_segments),
    )
