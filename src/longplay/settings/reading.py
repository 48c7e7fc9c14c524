"""The settings that determine how a log is parsed."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from longplay.settings.base import SettingsBase

# The minimum number of return visits in a log for the return-time model to be fitted.
MIN_RETURN_VISIT_COUNT = 50


class ReadingSettings(SettingsBase):
    """The keys that `read_log` applies. They cannot change once the log is read."""

    surface: Literal["feed", "page"] = Field(
        default="feed", description="How lists are shown: one item after another (feed), or all at once (page)."
    )
    list_order: Literal["displayed", "shuffled"] = Field(
        default="displayed",
        description="Whether a page's rows are in the order displayed, which gives their positions, or shuffled.",
    )
    visit_gap_minutes: float = Field(default=30, gt=0, description="Idle minutes that end a visit.")
    time_format: str = Field(
        default="", description="A strftime pattern for the time column, such as %d/%m/%Y. Empty: inferred."
    )
    encoding: str = Field(
        default="", description="The encoding of text files, such as cp1251. Empty: UTF-8, UTF-16 or Windows-1252."
    )
    text_model: str = Field(
        default="",
        description="A Model2Vec model, on the Hugging Face Hub or in a directory, that embeds the items' titles.",
    )
    liked_from: float = Field(
        default=0, ge=0, description="The lowest rating that is a positive. 0: any above 70% of the scale."
    )
    bots: Literal["drop", "keep"] = Field(default="drop", description="Whether the rows of bots are dropped or kept.")
    outliers: Literal["contain", "keep"] = Field(
        default="contain",
        description="contain: a time far beyond the rest is dropped, and a reward far larger than the rest is clipped.",
    )
    propensities: Literal["auto", "conditional", "marginal"] = Field(
        default="auto",
        description=(
            "conditional: given the list's earlier slots. marginal: of the slot alone. auto: by a request column."
        ),
    )

    @field_validator("encoding")
    @classmethod
    def _normalise_encoding(cls, encoding: str) -> str:
        if not encoding:
            return encoding
        try:
            return codecs.lookup(encoding).name
        except LookupError:
            raise ValueError("No encoding has that name") from None
