"""The bodies of requests and replies. FastAPI checks requests against them, and makes /openapi.json of them."""

from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import AfterValidator, ConfigDict, Field, StrictInt, with_config
from typing_extensions import TypedDict

from longhist.featurestore.events import read_features, read_time
from longhist.featurestore.users import MAX_USER_LENGTH, canonical_user
from longhist.jobs.serving.settings import MAX_CANDIDATES, MAX_EVENTS
from longhist.model.inputs.requests import read_column

Name = Annotated[str, Field(max_length=1024)]
Id = Name | Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)]
Text = Annotated[str, Field(max_length=16_384)]
Features = Annotated[list[Id], Field(max_length=1024, fail_fast=True)] | Annotated[Name, AfterValidator(read_features)]
Embedding = Annotated[list[Annotated[float, Field(ge=-1e38, le=1e38)]], Field(max_length=8192, fail_fast=True)]
Time = Annotated[
    Annotated[str, Field(max_length=64)] | StrictInt | float,
    AfterValidator(read_time),
    Field(description="ISO 8601, in UTC unless it has an offset; or a Unix time in seconds, ms, µs or ns."),
]
User = Annotated[
    str,
    Field(max_length=MAX_USER_LENGTH, description="puid:<account> or uniq:<device>", examples=["puid:42"]),
    Field(json_schema_extra={"pattern": "^(puid|uniq):.+"}),
    AfterValidator(canonical_user),
]

_IGNORING_OTHER_KEYS = with_config(ConfigDict(extra="ignore"))  # so that a row of a log can be passed whole


@_IGNORING_OTHER_KEYS
class Item(TypedDict, total=False):
    """The catalog fills in what is left out."""

    item_id: Id | None
    text: Text | None
    item_features: Features | None
    text_embedding: Embedding | None


class _Circumstances(TypedDict, total=False):
    surface: Name | None
    request_id: Id | None
    query: Text | None
    page: Id | None
    device: Id | None
    context_features: Features | None


@_IGNORING_OTHER_KEYS
class Context(_Circumstances, total=False):
    """The request. `timestamp` defaults to now, and `surface` to the model's target."""

    timestamp: Time | None


@_IGNORING_OTHER_KEYS
class Event(_Circumstances, Item, total=False):
    """An event, which needs a `surface`; or, with an `impression_id`, a click on the event that has that `event_id`."""

    timestamp: Required[Time]
    event_id: Id | None
    impression_id: Id | None
    position: Annotated[StrictInt, Field(ge=1, lt=2**31)] | None
    clicked: bool | None
    clicked_at: Time | None


def _names_an_item(candidate: Any) -> Any:
    if not any(candidate.values()) and candidate.get("item_id") != 0:
        raise ValueError(f"it has none of {', '.join(Item.__annotations__)}")
    return candidate


def _has_a_surface(event: Any) -> Any:
    if not any(read_column([event], name)[0] for name in ("surface", "impression_id")):
        raise ValueError("it needs a surface, or the impression_id that makes it a click")
    return event


Candidate = Annotated[Id | Annotated[Item, AfterValidator(_names_an_item)], Field(union_mode="left_to_right")]
Events = Annotated[list[Annotated[Event, AfterValidator(_has_a_surface)]], Field(max_length=MAX_EVENTS, fail_fast=True)]
Input = Literal["vector", "recent_events"]


@with_config(ConfigDict(extra="forbid"))
class ScoreRequest(TypedDict):
    user: User
    context: Context
    candidates: Annotated[
        list[Candidate], Field(max_length=MAX_CANDIDATES, fail_fast=True, description="Ids or items.")
    ]
    recent_events: NotRequired[Annotated[Events | None, Field(description="In place of those in Redis.")]]
    model_version: NotRequired[Annotated[Name | None, Field(description="A served version; by default the live one.")]]


class ScoreReply(TypedDict):
    scores: Annotated[list[float], Field(description="For each candidate, the chance of a click if it is on top.")]
    model_version: str
    unavailable: Annotated[
        list[Input], Field(description="What Redis could not give. The scores were made without it.")
    ]


@with_config(ConfigDict(extra="forbid"))
class EventsRequest(TypedDict):
    user: User
    events: Events


class EventsReply(TypedDict):
    recorded: Annotated[int, Field(description="How many of the events Redis did not hold yet, as they were given.")]


class Health(TypedDict):
    model_version: str
    served: list[str]


class Problem(TypedDict):
    error: str
    field: Annotated[str | None, Field(examples=["candidates[3].item_id"])]
