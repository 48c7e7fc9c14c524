"""Content features from titles and vectors, which are the only information about a new item."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.errors import InputError
from longplay.logs.io.table import build_single_cell_table

rng = np.random.default_rng(0)
ITEM_TOPICS = np.arange(120) % 3
TOPIC_WORDS = [
    ["goal", "league", "striker", "cup"],
    ["soup", "oven", "garlic", "bread"],
    ["vote", "senate", "law", "poll"],
]
TITLES = [f"The {' and '.join(rng.choice(TOPIC_WORDS[topic], 2, replace=False))} story" for topic in ITEM_TOPICS]
TOPIC_VECTORS = 3 + rng.normal(0, 1, (3, 80))
ITEM_VECTORS = TOPIC_VECTORS[ITEM_TOPICS] + rng.normal(0, 0.5, (120, 80))
# Each user chooses five items of topic `user % 3`. Items 90 to 119 have no events.
EVENTS = pl.DataFrame(
    [(user, user % 3 + 3 * item) for user in range(30) for item in rng.permutation(30)[:5]],
    ["user", "item"],
    orient="row",
)
COLUMNS_BY_FORMAT = {
    "titles": {"title": TITLES},
    "arrays": {"embedding": ITEM_VECTORS},
    "serialized_vectors": {"embedding": [str(vector.round(3).tolist()) for vector in ITEM_VECTORS]},
    "column_per_dimension": {f"e{dimension}": ITEM_VECTORS[:, dimension] for dimension in range(80)},
}


def read_log_with_content(content_format):
    items = pl.DataFrame({"item": range(120)} | COLUMNS_BY_FORMAT[content_format])
    return longplay.read_log(EVENTS, items=items)


@pytest.mark.parametrize("content_format", COLUMNS_BY_FORMAT)
def test_new_items_are_recommended_to_users_who_like_their_topic(content_format):
    log = read_log_with_content(content_format)
    model = longplay.train(log, "content")
    recommendations = model.recommend(range(3), 5, candidates=range(90, 120))
    recommended_topics = recommendations["item"].cast(int) % 3
    assert recommended_topics.to_list() == recommendations["user"].cast(int).to_list()
    clusters = log.item_codes[log.items.encode_exact(range(120)), 0]
    cluster_topic_pairs = set(zip(clusters, ITEM_TOPICS, strict=True))
    assert len(cluster_topic_pairs) == len(set(clusters))  # no cluster mixes topics
    assert len(set(clusters)) > 2


def test_an_added_item_gets_the_cluster_of_its_title():
    log = read_log_with_content("titles")
    new_item = build_single_cell_table("title", TITLES[7].upper() + ", at last")
    code = log.parser_state.item_encoders[0].encode(new_item, "title")
    assert code == log.item_codes[log.items.encode_exact([7])]


def test_vectors_of_unequal_length_are_rejected():
    items = pl.DataFrame({"item": [1, 2, 3], "v": [[0.5, 1], [0.1, 2], [0.3]]}, strict=False)
    with pytest.raises(InputError, match=r"row 2.*not a vector of 2 numbers"):
        longplay.read_log(EVENTS, items=items)


@pytest.mark.parametrize("content_format", ["titles", "arrays"])
def test_clustering_is_deterministic(content_format):
    first_encoder = read_log_with_content(content_format).parser_state.item_encoders[0]
    second_encoder = read_log_with_content(content_format).parser_state.item_encoders[0]
    np.testing.assert_array_equal(first_encoder.centroids, second_encoder.centroids)


@pytest.mark.parametrize("item_count", [8, 9, 120])
def test_clustering_a_small_catalogue_prints_nothing(item_count, capfd):
    items = pl.DataFrame({"item": range(item_count), "embedding": ITEM_VECTORS[:item_count]})
    log = longplay.read_log(EVENTS, items=items)
    assert len(log.parser_state.item_encoders) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("distinct_count", "expected_cluster_counts"), [(1, []), (2, [2]), (3, [3])])
def test_repeated_titles_leave_no_empty_clusters(distinct_count, expected_cluster_counts):
    titles = [" ".join(TOPIC_WORDS[index % distinct_count]) for index in range(119)]
    items = pl.DataFrame({"item": range(120), "title": [*titles, None]})
    encoders = longplay.read_log(EVENTS, items=items).parser_state.item_encoders
    assert [len(encoder.centroids) for encoder in encoders] == expected_cluster_counts


def test_reading_a_log_without_content_does_not_import_faiss():
    script = (
        "import sys, longplay, polars;"
        "longplay.read_log(polars.DataFrame({'item': [1]}));"
        "assert 'faiss' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
