"""Reads the TOML configuration file, whose keys correspond to command-line options."""

import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from longplay.errors import InputError


class ConfigFile(BaseModel):
    """The contents of a configuration file. `items` and `users` are paths."""

    model_config = ConfigDict(extra="forbid")

    items: str | None = None
    users: str | None = None
    query: str | None = None
    columns: dict[str, str | int | list[str | int]] = {}
    rewards: dict[str, float] = {}
    settings: dict[str, Any] = {}
    server: dict[str, Any] = {}


def read_config_file(source: str | PathLike[str] | None) -> ConfigFile:
    """Reads the file `source`, and resolves its paths against its directory. None gives an empty configuration."""
    if source is None:
        return ConfigFile()
    path = Path(source)
    try:
        config = ConfigFile.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"][:2]))
        valid_keys = ", ".join(ConfigFile.model_fields)
        raise InputError(f"{path}, {key}: {first_error['msg']}. The top-level keys are {valid_keys}.") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Pass a TOML file, as docs/how-to/prepare-a-log.md shows."
        ) from None

    resolved_paths = {}
    for key, value in (("items", config.items), ("users", config.users)):
        if value:
            resolved_paths[key] = str(path.parent / Path(value).expanduser())
    return config.model_copy(update=resolved_paths)
