"""Every `--set` key, and the registry of the algorithms whose config classes define most of them."""

from longplay.settings.listing import describe_settings
from longplay.settings.reading import MIN_RETURN_VISIT_COUNT, ReadingSettings
from longplay.settings.registry import AGENT_NAMES, ALGORITHMS, get_agent_spec, list_paper_agents, validate_agent_name
from longplay.settings.server import ServerSettings
from longplay.settings.training import CommonSettings, Settings
from longplay.settings.world import DEFAULT_LOG_ROW_COUNT, WorldSettings

__all__ = [
    "AGENT_NAMES",
    "ALGORITHMS",
    "DEFAULT_LOG_ROW_COUNT",
    "MIN_RETURN_VISIT_COUNT",
    "CommonSettings",
    "ReadingSettings",
    "ServerSettings",
    "Settings",
    "WorldSettings",
    "describe_settings",
    "get_agent_spec",
    "list_paper_agents",
    "validate_agent_name",
]
