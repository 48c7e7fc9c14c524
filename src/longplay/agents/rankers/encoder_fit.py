"""Fits an `InputEncoder`: selects the tags, feature values and ids that get embeddings, and fits the scalers."""

import jax
import numpy as np
from jaxtyping import Int

from longplay.agents.rankers.inputs import InputEncoder
from longplay.agents.rankers.training_rows import RankerRows
from longplay.nets.layers import Standardiser
from longplay.scorers.base import TrainingData
from longplay.scorers.content import build_item_content_codes
from longplay.state.replay import take_rows

MIN_EVENTS_PER_EMBEDDING = {"binary": 30, "real": 30, "choice": 2}  # for each tag, feature value or id
MAX_RANKER_EMBEDDINGS = 50_000
MAX_SCALER_ROWS = 20_000
CodeTable = Int[np.ndarray, "rows codes"]  # one row for each item or user; code 0 means none


def _build_code_tables(data: TrainingData) -> tuple[CodeTable, CodeTable, int]:
    """Returns the items' codes, the users' codes and the code count. Item content, item ids and users are disjoint."""
    catalogue = data.catalogue
    content_codes, content_code_count = build_item_content_codes(catalogue)

    # An item that expires soon gets no id embedding. The network must rank it by its counters, as it will have to rank
    # the items that replace it.
    min_expiry_time = data.events.time.max() + np.ptp(data.events.time)
    expiry_times = data.eligibility_rules.availability_periods[1:, 1]
    long_lived_items = np.flatnonzero(expiry_times > min_expiry_time) + 1
    id_codes = np.zeros(catalogue.n_items, int)
    id_codes[long_lived_items] = content_code_count + long_lived_items
    item_codes = np.column_stack([content_codes, id_codes])
    item_code_count = content_code_count + catalogue.n_items

    user_values = np.asarray(catalogue.user_codes)
    cardinalities = [field.cardinality for field in catalogue.user_fields]
    field_offsets = np.cumsum([0, *cardinalities])[:-1]
    user_codes = np.where(user_values > 0, user_values + item_code_count + field_offsets, 0).astype(int)
    return item_codes, user_codes, item_code_count + sum(cardinalities)


def _assign_embedding_rows(
    data: TrainingData, item_codes: CodeTable, user_codes: CodeTable, code_count: int
) -> Int[np.ndarray, " codes"]:
    """Returns each code's embedding row: from 1 in descending order of event count, or 0 for a rare code."""
    event_counts = np.zeros(code_count)
    for code_table, event_rows in ((item_codes, data.events.item), (user_codes, data.events.user)):
        row_event_counts = np.bincount(event_rows, minlength=len(code_table))
        np.add.at(event_counts, code_table, row_event_counts[:, None])
    event_counts[0] = 0

    frequent_code_count = (event_counts >= MIN_EVENTS_PER_EMBEDDING[data.feedback_type]).sum()
    embedding_count = min(frequent_code_count, MAX_RANKER_EMBEDDINGS)
    embedded_codes = np.argsort(-event_counts, kind="stable")[:embedding_count]
    embedding_rows = np.zeros(code_count, np.int32)
    embedding_rows[embedded_codes] = np.arange(embedding_count) + 1
    return embedding_rows


def _drop_empty_columns(code_table: CodeTable) -> CodeTable:
    """Sorts each row of `code_table`, which moves its zeros to the front, and drops the columns that are all zero."""
    sorted_table = np.sort(code_table, 1)
    return sorted_table[:, sorted_table.any(0)]


def fit_input_encoder(data: TrainingData, rows: RankerRows) -> InputEncoder:
    """Returns an encoder with the frequent codes of `data`, and with scalers fitted on a sample of `rows`."""
    item_codes, user_codes, code_count = _build_code_tables(data)
    embedding_rows = _assign_embedding_rows(data, item_codes, user_codes, code_count)

    stride = len(rows.user) // MAX_SCALER_ROWS + 1
    sampled_rows = take_rows(rows, slice(None, None, stride))
    candidate_features = sampled_rows.candidates.features[:, :2]  # the shown item and one other candidate
    action_features = candidate_features.reshape(-1, candidate_features.shape[-1])
    return InputEncoder(
        item_codes=jax.device_put(_drop_empty_columns(embedding_rows[item_codes])),
        user_codes=jax.device_put(_drop_empty_columns(embedding_rows[user_codes])),
        request_scaler=Standardiser.from_rows(sampled_rows.request.features.astype(np.float32)),
        action_scaler=Standardiser.from_rows(action_features.astype(np.float32)),
    )
