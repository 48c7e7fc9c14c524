"""Title embeddings from a pretrained model, here a tiny one in a directory."""

import sys

import numpy as np
import polars as pl
import pytest
from model2vec import StaticModel
from tokenizers import Tokenizer, models, pre_tokenizers

import longplay
from longplay import InputError

EVENTS = pl.DataFrame({"user_id": [1, 2, 3], "item_id": ["a", "b", "c"]})
ITEMS = pl.DataFrame({"item_id": list("abcd"), "title": ["football", "fodbold", "weather", None]})


def test_titles_without_a_shared_word_are_similar_by_their_embeddings(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "football": 1, "fodbold": 2, "weather": 3}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    vectors = np.repeat(np.array([[0, 0], [1, 0], [0.9, 0.1], [0, 1]], np.float32), 8, axis=1)
    StaticModel(vectors, tokenizer).save_pretrained(tmp_path)

    log = longplay.read_log(EVENTS, items=ITEMS, settings={"text_model": str(tmp_path)})
    embeddings = log.item_text.embeddings[log.items.encode(list("abcd"))]
    assert embeddings @ embeddings[0] == pytest.approx([1, 1, -1, 0], abs=0.01)


def test_missing_titles_or_extra_are_named(monkeypatch):
    with pytest.raises(InputError, match="needs an items file with a title column"):
        longplay.read_log(EVENTS, settings={"text_model": "any"})
    monkeypatch.setitem(sys.modules, "model2vec", None)
    with pytest.raises(InputError, match=r"longplay\[text\]"):
        longplay.read_log(EVENTS, items=ITEMS, settings={"text_model": "any"})
