"""Compares lists from the approximate index with exact lists."""

import dataclasses

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import longplay
from longplay.arrays import LARGE_CATALOGUE_SIZE
from longplay.model.catalogue_update import CatalogueUpdater, ItemUpdate
from longplay.training import indexing
from longplay.training.data import prepare_training_data

ITEM_COUNT = LARGE_CATALOGUE_SIZE + 1000
GROUP_COUNT = 40
START_TIMESTAMP = 1_767_225_600


@pytest.fixture(scope="module")
def log():
    """Each user chooses within one group of items. A tenth of the items have expired."""
    rng = np.random.default_rng(0)
    event_count = 60_000
    user_ids = np.arange(event_count) // 20
    indices_in_group = (rng.random(event_count) ** 6 * (ITEM_COUNT // GROUP_COUNT)).astype(int)
    item_ids = indices_in_group * GROUP_COUNT + user_ids % GROUP_COUNT
    timestamps = START_TIMESTAMP + rng.permutation(event_count)
    events = pl.DataFrame({"user_id": user_ids, "item_id": item_ids, "timestamp": timestamps})
    items = pl.DataFrame({"item_id": np.arange(ITEM_COUNT)}).with_columns(
        tags=pl.format("t{}", pl.col("item_id") % 7),
        available_until=pl.when(pl.col("item_id") // GROUP_COUNT % 10 == 3).then(START_TIMESTAMP + 50_000),
    )
    return longplay.read_log(events, items=items, settings={"width": 48, "repeats": "forbid"})


def reduce_evaluation_sizes(monkeypatch):
    monkeypatch.setattr("longplay.training.trainer.VALIDATION_FRACTION", 0.002)
    monkeypatch.setattr("longplay.training.report_sections.MAX_EVALUATED_USERS", 16)
    monkeypatch.setattr(indexing, "RECALL_USER_COUNT", 16)


@pytest.fixture(scope="module")
def model(log, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("indexed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("longplay.training.trainer.evaluate_validation_split", lambda *_: None)
        reduce_evaluation_sizes(monkeypatch)
        longplay.train(log, "mf").save(model_directory)
    return longplay.load(model_directory)


def recommend_without_index(model, users, **options):
    return dataclasses.replace(model, index=None).recommend(users, **options)


def test_index_recalls_exact_lists(model):
    users = range(1000, 1016)
    indexed_lists = model.recommend(users)
    exact_lists = recommend_without_index(model, users)
    common_rows = indexed_lists.join(exact_lists, ["user", "item"])
    assert len(exact_lists) == 160
    assert len(common_rows) >= 0.95 * len(exact_lists)
    assert common_rows["score"].to_numpy() == pytest.approx(common_rows["score_right"].to_numpy(), rel=0.25)
    assert model.report["index"]["recall"] >= 0.95
    assert len(model.index.key_items) < 0.91 * ITEM_COUNT


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"candidates": range(5000, 5030)}, id="candidates"),
        pytest.param({"tags": ["t3"]}, id="tags"),
        pytest.param({"exclude_tags": ["t0", "t1", "t2", "t3", "t4", "t5"]}, id="exclude_tags"),
        pytest.param({"exclude": range(30_000)}, id="exclude"),
        pytest.param({"at": START_TIMESTAMP}, id="at"),
    ],
)
def test_selective_filter_or_earlier_time_returns_exact_list(model, options):
    indexed_list = model.recommend([7], **options)
    exact_list = recommend_without_index(model, [7], **options)
    assert indexed_list["item"].to_list() == exact_list["item"].to_list()
    assert len(indexed_list) == 10


def test_permissive_filter_is_exact(model):
    user_events = model.log.events.select_users(model.log.users.encode_exact([7]))
    seen_item_ids = model.log.items.decode(user_events.item)
    item_ids = model.recommend([7, "unknown user"], exclude_tags=["t1"])["item"]
    assert len(item_ids) == 20
    assert not set(item_ids[:10]) & set(seen_item_ids)
    for item_id in item_ids.cast(int):
        assert item_id % 7 != 1  # the excluded tag
        assert item_id // GROUP_COUNT % 10 != 3  # the expired items


@pytest.mark.reported
def test_knn_head_is_searched_by_its_sparse_candidates(log, monkeypatch):
    reduce_evaluation_sizes(monkeypatch)
    report = longplay.train(log, "knn").report
    assert report["index"]["recall"] >= 0.95
    assert report["held_out"]["users"] == 16


def test_item_added_after_indexing_is_a_candidate(model):
    updated_model = CatalogueUpdater(model).apply_updates([ItemUpdate("new", 0.0)]).model
    predictor = updated_model.predictor
    no_events = model.log.events.take(slice(0))
    user_batch = predictor.load_user_batch(np.array([7]), no_events)
    request_times = np.array([model.log.end_time])
    requests, get_eligibility = predictor.build_requests(user_batch, request_times, np.zeros((1, 0), np.int32))

    search = predictor.get_search(updated_model.agent)
    items, eligibility = search.map_requests(lambda _, candidates: tuple(candidates), requests, get_eligibility, 10)
    new_item = updated_model.log.items.encode_exact(["new"])[0]
    assert new_item == ITEM_COUNT + 1
    assert items[eligibility > 0].max() == new_item


def test_planner_lists_are_exact_when_search_retrieves_every_item(trained, monkeypatch):
    exact_model = trained("auto")
    monkeypatch.setattr(indexing, "LARGE_CATALOGUE_SIZE", 0)
    monkeypatch.setattr("longplay.agents.ann.build.INDEX_CHUNK_SIZE", 64)
    monkeypatch.setattr("longplay.agents.ann.index.RESULTS_PER_QUERY", 200)
    data = prepare_training_data(exact_model.log)
    index = indexing.build_index_if_needed(
        exact_model.agent, data, exact_model.predictor.get_states, exact_model.log.end_time, 0
    )
    indexed_model = dataclasses.replace(exact_model, index=index)
    assert len(index.retrieval_weight_scales) == 2
    assert_frame_equal(indexed_model.recommend(range(16)), exact_model.recommend(range(16)), abs_tol=1e-4)
