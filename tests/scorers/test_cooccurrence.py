"""Co-occurrence counts on a log that is small enough to verify directly."""

import numpy as np
from tiny_logs import build_events_frame, build_log_and_data

from longplay.scorers.cooccurrence import COOCCURRENCE_DECAY, count_cooccurrences


def test_pairs_are_counted_within_a_user_and_decay_with_lag():
    rows = [("u", "a", 0, 1), ("u", "b", 1, 1), ("u", "d", 2, 0), ("u", "c", 3, 1), ("v", "a", 0, 1), ("v", "b", 1, 1)]
    _, data = build_log_and_data(build_events_frame(rows))

    pair_weights, like_counts = count_cooccurrences(data)

    expected_weights = [[0, 2 * COOCCURRENCE_DECAY, COOCCURRENCE_DECAY**2], [0, 0, COOCCURRENCE_DECAY], [0, 0, 0]]
    np.testing.assert_allclose(pair_weights.toarray()[1:4, 1:4], expected_weights, rtol=1e-6)
    assert like_counts.tolist() == [0, 2, 2, 1, 0]
