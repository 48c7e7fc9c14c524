"""The placebo data of the permutation test: the logged requests and responses, with items permuted within strata."""

import numpy as np
from jaxtyping import Int

from longplay.state.types import Catalogue
from longplay.user_model.confounders import Confounders
from longplay.user_model.features import EngagementRows, replace_items

MIN_STRATUM_VISITS = 4


def build_strata(confounders: Confounders, visit_indices: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Returns each event's stratum index: its period, subdivided by each other one of `confounders` in turn.

    Substrata with fewer than `MIN_STRATUM_VISITS` distinct `visit_indices` stay merged, because permuting a visit's
    items among themselves would preserve their effects.
    """
    page_length_bins = np.log2(confounders.page_length).astype(np.int32)
    groups = confounders._replace(page_length=page_length_bins).get_groups()
    groups.pop("period", None)
    groups.pop("trend", None)
    strata = confounders.period.astype(np.int64)
    for codes in sorted(groups.values(), key=np.max):
        # A 64-bit key packs two indices, so that `np.unique` finds the distinct pairs.
        merged_keys = strata << 32
        split_keys = merged_keys | (codes + 1)
        _, substrata = np.unique(split_keys, return_inverse=True)
        substratum_visit_keys = np.unique(substrata << 32 | visit_indices)
        visit_counts = np.bincount(substratum_visit_keys >> 32)
        keys = np.where(visit_counts[substrata] >= MIN_STRATUM_VISITS, split_keys, merged_keys)
        _, strata = np.unique(keys, return_inverse=True)
    return strata


def permute_items(catalogue: Catalogue, rows: EngagementRows, rng: np.random.Generator) -> EngagementRows:
    """Returns `rows` with items permuted within strata by `rng`, and pair features recomputed from `catalogue`."""
    strata = build_strata(rows.confounders, np.cumsum(rows.is_visit_start))
    # Both orders sort the rows by stratum. They differ only within each stratum.
    stable_order = np.argsort(strata, kind="stable")
    shuffled_order = np.lexsort((rng.random(len(strata)), strata))
    permuted_items = np.empty_like(rows.item)
    permuted_items[stable_order] = rows.item[shuffled_order]
    return replace_items(catalogue, rows, permuted_items)
