"""Embeds items' titles with a pretrained model, for the setting `text_model`."""

from dataclasses import replace

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.features.side_tables import SideTable
from longplay.logs.features.vectors import is_vector_column
from longplay.logs.schema.roles import find_standard_column

TITLE_EMBEDDING_COLUMN = "title_embedding"


def add_title_embeddings(item_table: SideTable, model_name: str) -> SideTable:
    """Returns `item_table` with a vector column of its titles, or unchanged if `model_name` is empty.

    Args:
        item_table: The items file.
        model_name: A Model2Vec model's name on the Hugging Face Hub, or its directory.

    Raises:
        InputError: If the table has no titles or has an embedding, or if the extra or the model cannot be loaded.
    """
    if not model_name:
        return item_table
    table = item_table.table
    title_column = find_standard_column(table, "title", [item_table.id_column])
    if not title_column:
        raise InputError(f"text_model={model_name} needs an items file with a title column. Add one, or unset it.")
    for column in table.frame.columns:
        if is_vector_column(table, column):
            raise InputError(f"{table.name} already has an embedding, {column!r}. Remove it, or unset text_model.")
    try:
        from model2vec import StaticModel
    except ImportError:
        raise InputError(f"text_model={model_name} needs the text extra: pip install 'longplay[text]'.") from None
    try:
        model = StaticModel.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        raise InputError(f"text_model={model_name} cannot be loaded: {error}") from None

    titles = table.read_labels(title_column)
    embeddings = model.encode(titles.fill_null("").to_list()).astype(np.float32)
    embedding_column = pl.when(titles.is_not_null()).then(pl.Series(embeddings)).alias(TITLE_EMBEDDING_COLUMN)
    return replace(item_table, table=replace(table, frame=table.frame.with_columns(embedding_column)))
