"""The JSON that the server takes and gives, and its limits."""

import asyncio
from typing import Annotated, Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

#: The most bytes in a body, seconds that it may take to arrive, and items in a batch.
MAX_BYTES, MAX_SECONDS, MAX_ITEMS = 2**20, 10, 1000
MAX_SLOTS = 100

Name = Annotated[str, Field(min_length=1, max_length=256)]
Id = Name | Annotated[int, Field(ge=-(2**63), le=2**64)]
Actions = Annotated[
    list[SkipValidation[Annotated[str, Field(min_length=1)] | int | bool | dict[str, Any]]],
    Field(
        min_length=1,
        description='Different names, or objects with an "id" and other columns.',
        examples=[["app", "video"]],
    ),
]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Decide(Body):
    """A request for one decision."""

    context: dict[str, Any] = Field({}, examples=[{"user": "u7", "hour": 14}])
    actions: Actions
    id: Id | None = Field(None, description="Your own, so that a retry gets the same answer.")
    slots: int | None = Field(None, ge=1, le=MAX_SLOTS, description="The places of a slate.")


class DecideAmongKnown(Decide):
    """A request to an agent that was trained on a table, which offers its actions by default."""

    actions: Actions | None = None  # type: ignore[assignment]


class Decided(Body):
    id: str
    action: str | int | bool | list[str | int | bool]
    propensity: float | list[float]


class Reward(Body):
    """What a decision has earned."""

    id: Id
    reward: float | None = Field(
        ge=-1e50, le=1e50, description="Null for a place that was not seen.", examples=[1.0]
    )
    place: int | None = Field(None, ge=0, lt=MAX_SLOTS, description="In a slate, counted from 0.")
    event: Name | None = Field(
        None, description="The rewards of different events add up. Each event counts once."
    )

    @model_validator(mode="after")
    def _null_needs_a_place(self) -> "Reward":
        if self.reward is None and self.place is None:
            raise ValueError("reward: expected a number, since only a slate's place may have null")
        return self


class Counted(Body):
    id: str
    counted: bool = Field(description="False for a repeat, a late reward or an unknown id.")


class Refusal(Body):
    detail: str


Item = TypeVar("Item", bound=Body)


def one_or_many(kind: type[Body]) -> dict[str, Any]:
    """The OpenAPI content for an item, or for a batch of them."""
    one = kind.model_json_schema()
    many = {"type": "array", "items": one, "minItems": 1, "maxItems": MAX_ITEMS}
    return {"application/json": {"schema": {"anyOf": [one, many]}}}


async def read(request: Request) -> bytes:
    """The body, if it is JSON by its type, and within the limits."""
    kind = request.headers.get("content-type", "")
    if kind.partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, f"Content-Type: expected application/json, got {kind!r:.60}")
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BYTES:
                    raise HTTPException(413, f"body: expected at most {MAX_BYTES:,} bytes")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"body: expected all of it within {MAX_SECONDS} s") from None
    return bytes(body)


def parse(body: bytes, kind: type[Item]) -> tuple[list[Item], bool]:
    """The items, and whether they came as a batch."""
    try:
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"body: expected JSON; {error}") from None
    given = data if (many := isinstance(data, list)) else [data]
    if not 0 < len(given) <= MAX_ITEMS:
        message = f"body: expected 1 to {MAX_ITEMS:,} items, got {len(given):,}"
        raise HTTPException(413 if given else 422, message)
    items: list[Item] = []
    try:
        items.extend(map(kind.model_validate, given))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = f"item {len(items) + 1}, " * many + str(next(iter(first["loc"]), "body"))
        raise HTTPException(422, f"{place:.80}: {first['msg']}") from None
    return items, many
