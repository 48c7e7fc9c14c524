import numpy as np

from longplay.learning.sampling import sample_by_inverse_cdf


def test_samples_are_proportional_to_the_weights_and_exclude_zero_weights():
    nonzero_items = [3, 63, 130]
    weights = np.zeros((267, 192), np.float32)
    weights[:, nonzero_items] = [1, 2, 5]
    uniform_samples = np.arange(801, dtype=np.float32).reshape(267, 3) / 800
    items, row_sums = sample_by_inverse_cdf(weights, uniform_samples)
    assert np.bincount(items.ravel())[nonzero_items].tolist() == [100, 200, 501]
    assert (row_sums == 8).all()
