"""The table that `longplay settings` prints."""

from collections.abc import Iterable

from longplay.settings.base import SettingsBase
from longplay.settings.registry import get_agent_spec
from longplay.settings.server import ServerSettings
from longplay.settings.training import CommonSettings, Settings
from longplay.settings.world import WorldSettings


def list_agent_keys(agent: str) -> list[str]:
    """Returns the keys that `agent` reads, the common ones included."""
    config_class = get_agent_spec(agent).config_class
    keys = {*CommonSettings.model_fields, *config_class.model_fields} - set(config_class.hidden_keys)
    return [key for key in Settings.model_fields if key in keys]


def describe_settings(agent: str | None = None) -> list[tuple[str, str, str]]:
    """Returns the key, default and description of each setting that `agent` reads.

    Without `agent`, it returns every setting. A key of `simulate` or `serve` has that command before its description.
    """
    settings = Settings()
    if agent is not None:
        config = settings.build_config(get_agent_spec(agent).config_class)
        return _describe_keys(settings.record_config(config), list_agent_keys(agent))
    world_keys = [key for key in WorldSettings.model_fields if key not in Settings.model_fields]
    return [
        *_describe_keys(settings, Settings.model_fields),
        *_describe_keys(WorldSettings(), world_keys, prefix="(simulate) "),
        *_describe_keys(ServerSettings(), ServerSettings.model_fields, prefix="(serve) "),
    ]


def _describe_keys(defaults: SettingsBase, keys: Iterable[str], prefix: str = "") -> list[tuple[str, str, str]]:
    rows = []
    for key in keys:
        default = getattr(defaults, key)
        default_text = "" if default == () else str(default)
        description = type(defaults).model_fields[key].description
        rows.append((key, default_text, f"{prefix}{description}"))
    return rows
