"""The settings of `longplay serve`."""

from pydantic import Field

from longplay.settings.base import SettingsBase


class ServerSettings(SettingsBase):
    """The keys that control exploration, learning, canaries and queueing in the server."""

    explore: float = Field(
        default=0.02,
        ge=0,
        le=1,
        description="The share of slots that go to a random item, favouring new ones. 0 ends all exploration.",
    )
    holdout: float = Field(default=0.05, ge=0, le=0.5, description="The share of users who always get myopic.")
    shadow: bool = Field(default=False, description="Log each list, and answer with the existing system's.")
    learn: bool = Field(default=True, description="Whether the model learns from feedback.")
    settle_seconds: float = Field(default=60, ge=0, description="How old an event is when it is learned from.")
    refit_minutes: float = Field(
        default=60, gt=0, description="The minimum time between two refits. A ranker waits 24 times as long."
    )
    refit_events: int = Field(default=200, ge=1, description="The minimum number of new events for a refit.")
    refit_seconds: float = Field(default=900, gt=0, description="A refit's budget.")
    canary: float = Field(default=0.1, gt=0, le=0.5, description="The fraction of users whom a canary model serves.")
    canary_minutes: float = Field(default=30, gt=0, description="The duration of a canary test.")
    retention_days: float = Field(default=30, ge=1, description="How long a request that got no feedback is kept.")
    queue: int = Field(default=1024, ge=1, description="Requests that may wait in a worker. More get a 503.")
