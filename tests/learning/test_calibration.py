import numpy as np
import pytest

from longplay.learning.calibration import compute_auc, compute_calibration_error, compute_log_loss

PREDICTIONS = np.array([0.1, 0.5, 0.5, 0.9])
LABELS = np.array([False, False, True, True])


def test_auc_counts_a_tie_as_a_half():
    assert compute_auc(PREDICTIONS, LABELS) == 3.5 / 4


def test_auc_of_a_single_class_is_none():
    assert compute_auc(PREDICTIONS, np.ones(4, bool)) is None


def test_log_loss_matches_a_known_value():
    assert compute_log_loss(PREDICTIONS, LABELS.astype(float)) == pytest.approx(-np.log(0.9 * 0.5) / 2)


def test_calibration_error_matches_a_known_value():
    assert compute_calibration_error(PREDICTIONS, LABELS.astype(float), bin_count=2) == pytest.approx(0.3)
