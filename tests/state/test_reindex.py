"""The item and user axes of every stored class, which catalogue updates and user deletion reindex."""

import jax.numpy as jnp
import numpy as np
import pytest

from longplay.model.storage.schema import RECORDS
from longplay.scorers.content import ContentScorer
from longplay.scorers.popularity import PopularityScorer
from longplay.state.reindex import RowAverages, find_axis_positions, reindex_axis

ITEM_AXES = {
    "Aftereffects": {"item_terms": 1},
    "Aversions": {"own": 1, "doubt": 1},
    "Bandit": {"bonus": 0},
    "Catalogue": {"tags": 0, "topics": 0, "item_codes": 0, "likeness_codes": 0, "item_appeals": 0},
    "Chain": {"last": 0, "following": 0},
    "Codes": {"items": 0},
    "Content": {"codes": 0, "weights": 0, "vectors": 0},
    "Exposure": {"log_ratios": 0},
    "Factors": {"vectors": 0, "bases": 0},
    "Features": {"item_vectors": 0, "item_effects": 0},
    "Future": {"effects": 0},
    "HistoryFeatures": {"clusters": 0},
    "ItemProfiles": {"embeddings": 0, "effects": 0},
    "ItemStates": {"event_counts": 0, "like_counts": 0, "reward_sums": 0, "elapsed_seconds": 0},
    "Lens": {"item_codes": 0},
    "LivePopularity": {"trained_scores": 0, "new_item_weights": 0},
    "Menu": {"actions": 0, "item_vectors": 0},
    "Neighbours": {"items": 0, "weights": 0},
    "Neural": {"reserve": 0},
    "Popularity": {"scores": 0},
    "Preference": {"vectors": 0, "bases": 0},
    "Pulse": {"features": 0},
    "RankingFeatures": {"release_minutes": 0, "content_priors": 0},
    "ReturnHead": {"appeal": 1},
    "Rules": {"available": 0},
    "Sequence": {"vectors": 0, "bases": 0},
    "Sight": {"born": 0},
    "Tables": {"items": 0, "biases": 0},
}
USER_AXES = {
    "Aversions": {"segments": 0},
    "Catalogue": {"user_codes": 0, "user_histories": 0},
    "Codes": {"users": 0},
    "Features": {"user_effects": 0},
    "Lens": {"user_codes": 0},
    "Menu": {"user_vectors": 0},
    "StayHead": {"user_effects": 0},
    "Tables": {"users": 0},
}


@pytest.mark.parametrize(("axis", "expected"), [("items", ITEM_AXES), ("users", USER_AXES)])
def test_stored_classes_have_expected_axes(axis, expected):
    stored_axes = {}
    for tag, record in RECORDS.items():
        positions = find_axis_positions(record.import_class(), axis)
        if positions:
            stored_axes[tag] = {record.get_stored_field(name): position for name, position in positions.items()}
    assert stored_axes == expected


def test_reindex_axis_recurses_and_maps_out_of_range_index_to_row_0():
    scorers = {"member": PopularityScorer(jnp.array([0.5, 1.0, 2.0]))}
    assert reindex_axis(scorers, "items", np.array([0, 2, 1, 7]))["member"].scores.tolist() == [0.5, 2, 1, 0.5]
    assert reindex_axis(scorers, "users", np.array([0]))["member"].scores.shape == (3,)


def test_rows_are_averaged_only_in_records_without_codes():
    weights = jnp.array([[0.0], [1.0], [4.0]])
    content_scorer = ContentScorer(jnp.array([[0], [7], [8]]), weights, jnp.zeros(9), jnp.ones(()))
    scorers = {"popularity": PopularityScorer(weights[:, 0]), "content": content_scorer}
    averages = RowAverages(target_rows=np.array([3]), source_rows=np.array([[1, 2]]))
    extended_scorers = reindex_axis(scorers, "items", np.array([0, 1, 2, 2]), averages)
    assert extended_scorers["popularity"].scores.tolist() == [0, 1, 4, 2.5]
    assert extended_scorers["content"].weights[:, 0].tolist() == [0, 1, 4, 4]
