"""The server's routes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.types import ASGIApp, Receive, Scope, Send

import torchcb
from torchcb.core import Requests
from torchcb.serving.errors import BadRequest, Conflict, blaming_request
from torchcb.serving.ledger import Ledger
from torchcb.serving.named import with_default_offer
from torchcb.serving.padding import BYTES, CELLS, Shape
from torchcb.serving.server import bodies
from torchcb.serving.server.batcher import Batcher
from torchcb.serving.server.guard import Guard
from torchcb.serving.server.metrics import Metrics, Timed

Route = Callable[[Request], Awaitable[Response]]
REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": bodies.Refusal, "description": "The request is at fault. Nothing changed"},
    503: {"model": bodies.Refusal, "description": "Overload or a full disk. Try again"},
}


def make_app(ledger: Ledger, token: str | None = None) -> ASGIApp:
    """Routes over a ledger, which stays the caller's to close."""
    executor, metrics = ThreadPoolExecutor(1, "torchcb requests"), Metrics(ledger)
    decisions = Batcher(partial(_decide, ledger), executor)
    rewards = Batcher(partial(_reward, ledger), executor)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with executor:
            yield

    # FastAPI's pages of documentation would load scripts from other hosts.
    app = FastAPI(
        title="torchcb",
        version=torchcb.__version__,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
        responses=REFUSALS,
    )

    kind = bodies.DecideAmongKnown if ledger.agent.schema.actions else bodies.Decide

    @app.post("/decide", **_described(kind, bodies.Decided))
    async def decide(request: Request) -> Response:
        """Choose an action for one request, or for each of a list."""
        items, many = bodies.parse(body := await bodies.read(request), kind)
        rounds = [_round(item, ledger) for item in items]
        if len({item.slots for item in items}) > 1:
            raise HTTPException(422, "slots: expected the same in each item of a list")
        shape = _shape(rounds, len(body))
        return _json(await decisions.submit(rounds, len(body), shape, items[0].slots), many)

    @app.post("/reward", **_described(bodies.Reward, bodies.Counted))
    async def reward(request: Request) -> Response:
        """Report what a decision has earned, or each of a list."""
        items, many = bodies.parse(body := await bodies.read(request), bodies.Reward)
        return _json(await rewards.submit(items, len(body), Shape(len(items))), many)

    @app.get("/health")
    async def health() -> dict[str, str | int | float]:
        """The ledger's counts, or a 503 with the reason why it cannot go on."""
        if ledger.error:
            raise HTTPException(503, ledger.error)
        return {"status": "ok", **ledger.status}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        """Counts and latencies, for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if token is not None:
        description = app.openapi()
        description["security"] = [{"token": []}]
        description["components"]["securitySchemes"] = {
            "token": {"type": "http", "scheme": "bearer"}
        }
    return Timed(Guard(Shortcut(app, {"/decide": decide, "/reward": reward}), token), metrics)


class Shortcut:
    """Calls the busy routes directly. FastAPI's way to a route costs as much as a decision."""

    def __init__(self, app: ASGIApp, posts: dict[str, Route]) -> None:
        self.app, self.posts = app, posts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self.app
        if scope.get("method") == "POST" and (route := self.posts.get(scope["path"])):
            try:
                response = await route(Request(scope, receive))
            except (HTTPException, ValueError, OSError) as error:
                response = _refusal(error)
        await response(scope, receive, send)


def _described(given: type[bodies.Body], returned: type[bodies.Body]) -> dict[str, Any]:
    """The routes read their own bodies, to stop at the limit, so FastAPI is told of them."""
    return {
        "response_class": Response,
        "openapi_extra": {"requestBody": {"required": True, "content": bodies.one_or_many(given)}},
        "responses": {200: {"content": bodies.one_or_many(returned)}},
    }


def _round(item: bodies.Decide, ledger: Ledger) -> tuple[Any, ...]:
    """The checked row, the actions, the id and the slots."""
    with blaming_request():
        if item.actions:
            request = Requests.of(item.context, [item.actions])
        else:
            request = with_default_offer(item.context, ledger.agent.schema)
    id = None if item.id is None else str(item.id)
    return request.rows[0], request.actions[0], id, item.slots


def _shape(rounds: list[Any], body: int) -> Shape:
    """Of one HTTP request, which is decided whole and so must fit."""
    places = sum(slots or 1 for *_, slots in rounds)  # each is kept with its request
    shape = Shape(places, max(len(offer) for _, offer, *_ in rounds), body)
    if not shape.fits():  # the whole body was a quick bound on its largest part
        parts = (part for row, offer, *_ in rounds for part in (row, *offer))
        shape = shape._replace(size=max(len(to_json(part)) for part in parts))
    if not shape.fits():
        raise HTTPException(
            413,
            f"body: expected at most {CELLS:,} actions in all, and {BYTES:,} bytes if each were as "
            f"large as the largest context or action; got {shape.rounds:,} times {shape.actions:,} "
            f"of {shape.size:,} bytes",
        )
    return shape


def _decide(ledger: Ledger, rounds: list[Any]) -> list[dict[str, Any]]:
    rows, offers, ids, slots = map(list, zip(*rounds, strict=True))
    answers = ledger.decide(Requests(rows, offers), slots=slots[0], ids=ids)
    return [answer._asdict() for answer in answers]


def _reward(ledger: Ledger, items: list[bodies.Reward]) -> list[dict[str, Any]]:
    ids, events = [str(item.id) for item in items], [item.event for item in items]
    rewards, places = [item.reward for item in items], [item.place for item in items]
    counted = ledger.reward(ids, rewards, event=events, place=places)
    return [{"id": id, "counted": counts} for id, counts in zip(ids, counted, strict=True)]


def _json(results: list[Any], many: bool) -> Response:
    return Response(to_json(results if many else results[0]), media_type="application/json")


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    if isinstance(error, BadRequest):
        return JSONResponse({"detail": str(error)}, 409 if isinstance(error, Conflict) else 422)
    return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})
