"""The settings of `longplay simulate`."""

from typing import Literal

from pydantic import Field

from longplay.settings.training import Settings

DEFAULT_LOG_ROW_COUNT = 150_000


class WorldSettings(Settings):
    """An agent's settings, and those of the world in which it is evaluated."""

    rule: Literal["own", "tag", "distance"] = Field(
        default="own", description="The leave rule: the world's own, tag or distance."
    )
    window: Literal["full", "published"] = Field(
        default="full", description="published: look back only min(t, N - t) items while t < N, as DORL's programs do."
    )
    lookback: int = Field(default=0, ge=0, le=30, description="The rule's N. 0: 4 for tags and 7 for distance.")
    tolerance: int = Field(
        default=0, ge=0, description="The tag rule's M: how often a tag may occur in the last N items."
    )
    distance: float = Field(default=6, gt=0, description="The distance rule's d.")
    log_rows: int = Field(
        default=DEFAULT_LOG_ROW_COUNT, ge=1000, le=5_000_000, description="About how many rows the world logs."
    )
    live_users: int = Field(default=1000, ge=10, le=20_000, description="The users of the news and shop worlds.")
    live_days: float = Field(default=14, ge=1, le=14, description="Days of their log, and days of serving after it.")
    judged_users: int = Field(
        default=512, ge=1, description="The maximum number of evaluated users, for each agent and seed."
    )
