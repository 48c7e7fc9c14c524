"""The stored format changes only together with its snapshot."""

import json
import re
from pathlib import Path

import pytest
from safetensors import safe_open

from longplay import InputError
from longplay.model.storage.codec import decode, list_attributes
from longplay.model.storage.schema import RECORDS

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


def test_stored_tags_and_fields_equal_snapshot():
    stored_fields = {}
    for tag, record in RECORDS.items():
        attributes = list_attributes(record.import_class())
        assert set(record.attributes.values()) <= set(attributes)
        stored_fields[tag] = sorted(map(record.get_stored_field, attributes))
    assert stored_fields == json.loads((FORMATS_DIRECTORY / "schema.json").read_text())


def test_each_tag_occurs_in_a_stored_model():
    tags = set()
    for path in FORMATS_DIRECTORY.glob("*/*/model.safetensors"):
        with safe_open(path, "numpy") as file:
            structure = file.get_tensor("structure").tobytes().decode()
        tags.update(re.findall(r'\["([A-Z]\w*)", \{', structure))
    assert tags == set(RECORDS)


def test_unknown_tag_is_rejected():
    with pytest.raises(InputError, match="unknown record tag 'Popen'"):
        decode(["Popen", {}], {})
