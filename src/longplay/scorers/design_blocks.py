"""Design matrices of the random effects of items, users and contexts.

Item and user blocks are ordered from coarse to fine, because an earlier block has priority in explaining the variance.
"""

import numpy as np
from jaxtyping import Int

from longplay.arrays import FeatureField, SparseMatrix
from longplay.learning.random_effects import DesignBlocks, build_indicator_matrix
from longplay.state.types import Catalogue


def _build_field_blocks(
    name_prefix: str, fields: tuple[FeatureField, ...], codes: Int[np.ndarray, "rows fields"]
) -> dict[str, SparseMatrix]:
    return {
        f"{name_prefix} {index}": build_indicator_matrix(codes[:, index], field.cardinality)
        for index, field in enumerate(fields)
    }


def _sort_by_column_count(blocks: DesignBlocks) -> dict[str, SparseMatrix]:
    sorted_names = sorted(blocks, key=lambda name: blocks[name].shape[1])
    return {name: blocks[name] for name in sorted_names}


def build_item_blocks(catalogue: Catalogue) -> dict[str, SparseMatrix]:
    """Returns indicator matrices of the tags, features and ids of the items of `catalogue`, with a row per item."""
    blocks = {"tag": build_indicator_matrix(np.asarray(catalogue.tags), catalogue.n_tags)}
    blocks |= _build_field_blocks("item feature", catalogue.item_fields, np.asarray(catalogue.item_codes))
    id_block = build_indicator_matrix(np.arange(catalogue.n_items), catalogue.n_items)
    return _sort_by_column_count(blocks) | {"item": id_block}


def build_user_blocks(catalogue: Catalogue) -> dict[str, SparseMatrix]:
    """Returns indicator matrices of the features and ids of the users of `catalogue`, with a row per user."""
    blocks = _build_field_blocks("user feature", catalogue.user_fields, np.asarray(catalogue.user_codes))
    id_block = build_indicator_matrix(np.arange(catalogue.n_users), catalogue.n_users)
    return _sort_by_column_count(blocks) | {"user": id_block}


def build_context_blocks(catalogue: Catalogue, contexts: Int[np.ndarray, "rows fields"]) -> dict[str, SparseMatrix]:
    """Returns an indicator matrix for each of `catalogue.context_fields`, with a row for each of `contexts`."""
    return _build_field_blocks("context", catalogue.context_fields, contexts)


def select_block_rows(blocks: DesignBlocks, rows: np.ndarray) -> dict[str, SparseMatrix]:
    """Returns `blocks` with each matrix indexed by `rows`."""
    return {name: block[rows] for name, block in blocks.items()}
