"""KuaiRec and KuaiRand, from small files in their publishers' formats."""

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.experiments.datasets import reward_matrices


def build_kuairec_frame(user_ids, video_ids, watch_ratios):
    """Returns rows with the columns of KuaiRec's matrices."""
    return pl.DataFrame(
        {
            "user_id": user_ids,
            "video_id": video_ids,
            "play_duration": 9,
            "video_duration": 1000 + np.array(video_ids),
            "time": "2020-07-05 05:27:48.378",
            "date": 20200705.0,
            "timestamp": 1.6e9 + np.arange(len(user_ids)),
            "watch_ratio": watch_ratios,
        }
    )


def write_kuairec_files(directory, rng):
    directory.mkdir()
    small_matrix = build_kuairec_frame([14, 14, 19, 19, 21], [7, 3, 7, 3, 7], [0.5, 9.0, 1.5, 2.0, 1.0])
    small_matrix.with_columns(timestamp=None).write_csv(directory / "small_matrix.csv")
    big_matrix = build_kuairec_frame(rng.integers(30, size=300), rng.integers(10, size=300), rng.gamma(2, 1, 300))
    big_matrix.write_csv(directory / "big_matrix.csv")
    categories = pl.DataFrame({"video_id": range(10), "feat": ["[8]"] * 7 + ["[27, 9]"] * 3})
    categories.write_csv(directory / "item_categories.csv")


def write_kuairand_files(directory, rng):
    """Only the videos with even ids are clicked."""
    directory.mkdir()
    for log_name in ("random_4_22_to_5_08", "standard_4_08_to_4_21"):
        video_ids = rng.integers(10, size=600)
        columns = {
            "user_id": rng.integers(20, size=600),
            "video_id": video_ids,
            "time_ms": 1650000000000 + 99_000 * np.arange(600),
            "is_click": 1 - video_ids % 2,
            "tab": 1,
        }
        pl.DataFrame(columns).write_csv(directory / f"log_{log_name}_pure.csv")
    features = pl.DataFrame({"video_id": range(10), "video_duration": 9.0, "tag": ["39,68", None] * 5})
    features.write_csv(directory / "video_features_basic_pure.csv")


@pytest.fixture
def data_directory(tmp_path):
    rng = np.random.default_rng(0)
    write_kuairec_files(tmp_path / "kuairec", rng)
    write_kuairand_files(tmp_path / "kuairand", rng)
    return tmp_path


def test_kuairec_loads_from_the_publishers_files(data_directory):
    dataset = reward_matrices.load_kuairec(data_directory)
    assert dataset.rewards.tolist() == [[5, 0.5], [2, 1.5], [3.5, 1]]
    assert [np.flatnonzero(item_tags).tolist() for item_tags in dataset.tags] == [[8], [9, 27]]

    big_matrix = pl.read_csv(data_directory / "kuairec/big_matrix.csv")
    training_events = dataset.load_training_events(0)
    assert ((training_events["item_id"] == 1) == (big_matrix["video_id"] == 7)).all()
    assert training_events["user_id"].n_unique() == big_matrix["user_id"].n_unique()

    (result,) = longplay.simulate(
        "kuairec", "popularity", data=data_directory, protocol="rule-given", seeds=1, settings={"log_rows": 1000}
    )
    assert result["reward"] == 4.5


def test_kuairand_loads_from_the_publishers_files(data_directory):
    dataset = reward_matrices.load_kuairand(data_directory)
    assert dataset.rewards.shape == (20, 10)
    assert dataset.rewards[:, ::2].min() > 0.8
    assert dataset.rewards[:, 1::2].max() < 0.2
    assert dataset.tags.sum(axis=1).tolist() == [2, 0] * 5
    assert len(dataset.load_training_events(0)) == 600
