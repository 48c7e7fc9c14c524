"""The bodies of HTTP requests and responses, and their limits.

A model's docstring and its fields' descriptions appear in the OpenAPI spec.
"""

import time
from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StringConstraints,
    Tag,
    TypeAdapter,
    model_validator,
)

from longplay.logs.events.outliers import MAX_FUTURE_SECONDS

MAX_BODY_BYTES = 1_048_576
MAX_FEEDBACK_BATCH_SIZE = 1000  # events
MAX_K = 256
MAX_ID_LENGTH = 256  # characters
MAX_FILTER_IDS = 10_000  # ids in one filter
MAX_REQUEST_TAGS = 256
MAX_REQUEST_FIELDS = 64  # of a context, or of an item's features
MAX_NUMBER_MAGNITUDE = 1e9
ANONYMOUS_USER_PREFIX = "visit:"  # an anonymous user's id is this prefix followed by the visit's id

_NO_NUL_PATTERN = r"^[^\x00]*$"  # PostgreSQL cannot store NUL in text
_SINGLE_LINE_PATTERN = r"^[^\x00\r\n]*$"  # no route matches a path that contains a line break
_DATETIME_ADAPTER = TypeAdapter(datetime)


def _parse_timestamp(value: Any) -> float:
    """Converts ISO 8601, or Unix seconds or milliseconds, to Unix seconds. The default time zone is UTC."""
    timestamp = _DATETIME_ADAPTER.validate_python(value)
    if not 1900 < timestamp.year < 2200:
        raise ValueError(f"A time must be between the years 1900 and 2200, got the year {timestamp.year}")
    if timestamp.tzinfo is None:
        timestamp = timestamp.replace(tzinfo=UTC)
    return timestamp.timestamp()


def _convert_integer_id(value: Any) -> Any:
    # `isinstance` would also accept a boolean.
    return str(value) if type(value) is int else value


IdString = Annotated[
    str,
    StringConstraints(min_length=1, max_length=MAX_ID_LENGTH, pattern=_SINGLE_LINE_PATTERN),
    BeforeValidator(_convert_integer_id, json_schema_input_type=str | int),
]
IdList = Annotated[list[IdString], Field(max_length=MAX_FILTER_IDS)]
BoundedNumber = Annotated[float, Field(ge=-MAX_NUMBER_MAGNITUDE, le=MAX_NUMBER_MAGNITUDE)]
FieldValue = (
    Annotated[str, StringConstraints(max_length=MAX_ID_LENGTH, pattern=_NO_NUL_PATTERN)]
    | bool
    | Annotated[int, Field(gt=-(2**63), lt=2**63)]
    | float
    | None
)
FieldValues = Annotated[dict[IdString, FieldValue], Field(max_length=MAX_REQUEST_FIELDS)]
RequestTimestamp = Annotated[Any, BeforeValidator(_parse_timestamp, json_schema_input_type=datetime | float)]


class RequestBody(BaseModel):
    """A request body that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class UserRequestBody(RequestBody):
    """The fields that identify a request's user, visit, time and context."""

    user: IdString | None = Field(None, description="If omitted, `visit` identifies an anonymous user.")
    visit: IdString | None = None
    time: RequestTimestamp | None = Field(
        None, description="ISO 8601, or seconds or milliseconds since 1970. Default: now."
    )
    context: FieldValues | None = None

    @property
    def effective_user_id(self) -> str | None:
        """`user`, or else the id of the anonymous user of `visit`. None if both are omitted."""
        if self.user is not None:
            return self.user
        if self.visit is not None:
            return ANONYMOUS_USER_PREFIX + self.visit
        return None


class RecommendRequest(UserRequestBody):
    """A request for a list of `k` items, with optional filters."""

    k: int = Field(10, ge=1, le=MAX_K)
    candidates: IdList | None = None
    exclude: IdList | None = None
    tags: IdList | None = None
    exclude_tags: IdList | None = None
    shown: Annotated[list[IdString], Field(max_length=MAX_K)] | None = Field(
        None, description="In shadow mode: the existing system's list."
    )


class RankRequest(UserRequestBody):
    """A request to order all of `candidates`."""

    candidates: Annotated[list[IdString], Field(min_length=1, max_length=MAX_K)]

    def to_recommend_request(self) -> RecommendRequest:
        """Returns the request for a list of all the candidates. In shadow mode, their given order is what was shown."""
        return RecommendRequest.model_construct(**dict(self), k=len(self.candidates), shown=self.candidates)


class FeedbackRequest(UserRequestBody):
    """One event. It needs `user` or `visit`, and `reward` or `event`."""

    item: IdString
    reward: BoundedNumber | None = Field(
        None, description="Converted by the rule of the model's training log, so a low rating is worth 0."
    )
    event: IdString | None = Field(None, description="An event type. One of unknown meaning needs a `reward`.")
    id: IdString | None = Field(None, description="An event that repeats one of the user's ids is stored once.")
    request: IdString | None = None
    position: int | None = Field(None, ge=0, le=10**6)
    propensity: float | None = Field(None, gt=0, le=1)

    @model_validator(mode="after")
    def _validate_event(self) -> Self:
        if self.user is None and self.visit is None:
            raise ValueError("Feedback needs `user` or `visit`, and both are missing")
        if self.reward is None and self.event is None:
            raise ValueError("Feedback needs `reward` or `event`, and both are missing")
        if self.time is not None and self.time > time.time() + MAX_FUTURE_SECONDS:
            formatted_time = datetime.fromtimestamp(self.time, UTC).isoformat(timespec="seconds")
            raise ValueError(f"time={formatted_time} is over a day in the future. Correct it, or omit it")
        return self


class ItemUpdateRequest(RequestBody):
    """The changes to an item. An omitted field keeps its value."""

    tags: Annotated[list[IdString], Field(max_length=MAX_REQUEST_TAGS)] | None = None
    features: FieldValues | None = None
    available_from: RequestTimestamp | None = None
    available_until: RequestTimestamp | None = None
    restore: bool = Field(False, description="Restores a deleted item, as an empty body does.")


class RecommendedItem(BaseModel):
    """One slot of a list."""

    item: str
    score: float
    propensity: float | None


class RecommendResponse(BaseModel):
    """A list, with the request id that its feedback should carry."""

    request: str
    items: list[RecommendedItem]
    source: str = Field(description="The agent's name, fallback or shadow.")
    model: int = Field(description="The model's version.")


class RankResponse(RecommendResponse):
    """Every candidate, best first."""

    unknown: list[str] = Field(description="The candidates that are not in the catalogue. They come last.")


class FeedbackResponse(BaseModel):
    """The number of events that were stored, and the number that repeated a stored id."""

    stored: int
    duplicates: int


def _get_feedback_body_tag(body: Any) -> str:
    return "events" if isinstance(body, list) else "event"


RECOMMEND_ADAPTER = TypeAdapter(RecommendRequest)
RANK_ADAPTER = TypeAdapter(RankRequest)
ITEM_UPDATE_ADAPTER = TypeAdapter(ItemUpdateRequest)
FEEDBACK_ADAPTER: TypeAdapter[FeedbackRequest | list[FeedbackRequest]] = TypeAdapter(
    Annotated[
        Annotated[FeedbackRequest, Tag("event")]
        | Annotated[list[FeedbackRequest], Field(max_length=MAX_FEEDBACK_BATCH_SIZE), Tag("events")],
        Discriminator(_get_feedback_body_tag),
    ]
)
_MAX_PATH_ID_LENGTH = MAX_ID_LENGTH + len(ANONYMOUS_USER_PREFIX)
PATH_ID_ADAPTER: TypeAdapter[str] = TypeAdapter(
    Annotated[str, StringConstraints(min_length=1, max_length=_MAX_PATH_ID_LENGTH, pattern=_NO_NUL_PATTERN)]
)
