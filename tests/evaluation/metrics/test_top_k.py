import numpy as np
import pytest

from longplay.evaluation.metrics.top_k import compute_intra_list_similarity, compute_ranking_metrics


def test_ranking_metrics_match_worked_example():
    """User 0 has one of two likes at rank 2. User 1 has an empty list. User 2 has no like, and is not evaluated."""
    lists = np.array([[5, 6, 7], [0, 0, 0], [5, 6, 7]])
    metrics = compute_ranking_metrics(lists, users=np.array([0, 0, 0, 1]), items=np.array([6, 9, 6, 0]), k=3)
    discount = 1 / np.log2(3)
    expected = {"hit_ratio": 1, "precision": 1 / 3, "recall": 1 / 2, "map": 1 / 4, "ndcg": discount / (1 + discount)}
    for name, value in expected.items():
        assert metrics[name] == pytest.approx([value, 0])


def test_intra_list_similarity_matches_worked_example():
    """Of the three pairs of tagged items, one shares one of two tags. The fourth item has no tag."""
    tags = np.array([[[1, 0], [1, 2], [3, 0], [0, 0]]])
    assert compute_intra_list_similarity(tags) == pytest.approx(0.5**0.5 / 3)
