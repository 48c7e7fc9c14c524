"""Encodes a model as JSON and named arrays, and decodes it, by the table in `schema`."""

import dataclasses
from typing import Any

import jax
import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.model.storage.schema import RECORDS, TAGS


def list_attributes(stored_class: Any) -> list[str]:
    """Returns the field names of `stored_class`: a dataclass, a named tuple or a Pydantic model."""
    if dataclasses.is_dataclass(stored_class):
        return [field.name for field in dataclasses.fields(stored_class)]
    if issubclass(stored_class, tuple):
        return list(stored_class._fields)
    return list(stored_class.model_fields)


def _encode_array(array: Any, arrays: dict[str, Any]) -> list[str]:
    # An array that two objects share, such as a retriever's, is stored once.
    name = next((name for name, stored in arrays.items() if stored is array), str(len(arrays)))
    arrays[name] = array
    return ["numpy" if isinstance(array, np.ndarray) else "jax", name]


def _encode_record(tag: str, instance: Any, arrays: dict[str, Any]) -> list[Any]:
    record = RECORDS[tag]
    fields = {}
    for attribute in list_attributes(type(instance)):
        fields[record.get_stored_field(attribute)] = encode(getattr(instance, attribute), arrays)
    return [tag, fields]


def encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Returns `value` as JSON data, and adds its arrays to `arrays`. Anything but a scalar becomes [tag, content]."""
    value_type = type(value)
    if isinstance(value, np.ndarray | jax.Array):
        return _encode_array(value, arrays)
    if isinstance(value, pl.Series):
        return ["text", value.to_list()]
    tag = TAGS.get(f"{value_type.__module__}:{value_type.__qualname__}")
    if tag:
        return _encode_record(tag, value, arrays)
    if isinstance(value, dict):
        return ["dict", {name: encode(element, arrays) for name, element in value.items()}]
    if value_type in (tuple, list):
        return [value_type.__name__, [encode(element, arrays) for element in value]]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value_type.__name__} is not part of the stored format. Add it to schema.RECORDS.")


def _decode_record(tag: str, fields: dict[str, Any], arrays: dict[str, Any]) -> Any:
    if tag not in RECORDS:
        raise InputError(f"The model file contains the unknown record tag {tag!r}. Upgrade Longplay.")
    record = RECORDS[tag]
    arguments = {record.get_attribute(name): decode(value, arrays) for name, value in fields.items()}
    return record.import_class()(**arguments)


def decode(encoded: Any, arrays: dict[str, Any]) -> Any:
    """Returns the value that `encode` turned into `encoded` and `arrays`."""
    match encoded:
        case ["numpy", name]:
            return arrays[name]
        case ["jax", name]:
            if not isinstance(arrays[name], jax.Array):
                arrays[name] = jax.device_put(arrays[name])  # in place, so that a shared array stays shared
            return arrays[name]
        case ["text", values]:
            return pl.Series(values, dtype=pl.String)
        case ["tuple", values]:
            return tuple(decode(value, arrays) for value in values)
        case ["list", values]:
            return [decode(value, arrays) for value in values]
        case ["dict", fields]:
            return {name: decode(value, arrays) for name, value in fields.items()}
        case [tag, fields]:
            return _decode_record(tag, fields, arrays)
    return encoded
