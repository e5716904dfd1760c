"""The HTTP application, called as a server would call it, but with no socket."""

import asyncio
import json
import threading

import pytest

from torchcb import Bandit, Ledger, Log, SquareCB, warm_start
from torchcb.oracles import Ridge
from torchcb.serving.server import batcher, bodies
from torchcb.serving.server.app import make_app

REQUEST = {"context": {"user": "u7"}, "actions": ["app", "video"]}
TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def ledger():
    with Ledger(Bandit(), 600) as ledger:
        yield ledger


async def send(app, path, body=None, **headers):
    """The status and the answer. A body of bytes goes as it is, in chunks."""
    headers = {"host": "localhost:8000", "content_type": "application/json"} | headers
    text = body if isinstance(body, bytes) else json.dumps(body).encode()
    chunks, sent = [text[start : start + 2**16] for start in range(0, len(text) + 1, 2**16)], []
    scope = {
        "type": "http",
        "method": "GET" if body is None else "POST",
        "path": path,
        "query_string": b"",
        "headers": [(n.replace("_", "-").encode(), v.encode()) for n, v in headers.items()],
    }

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def reply(message):
        sent.append(message)

    await app(scope, receive, reply)
    return sent[0]["status"], json.loads(sent[1]["body"])


def call(app, *arguments, **headers):
    return asyncio.run(send(app, *arguments, **headers))


def together(app, requests):
    async def gathered():
        return await asyncio.gather(*(send(app, "/decide", request) for request in requests))

    return asyncio.run(gathered())


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/decide", b"", 400, "expected JSON"),
        ("/decide", b'{"context": {"a": NaN}, "actions": ["a"]}', 400, "expected JSON"),
        ("/decide", b'{"actions": ["\xff"]}', 400, "expected JSON"),
        ("/decide", b"[" * 100_000, 400, "recursion"),
        ("/decide", b" " * (bodies.MAX_BYTES + 1), 413, "bytes"),
        ("/decide", [REQUEST] * 1001, 413, "1,000 items"),
        ("/decide", [REQUEST] * 9 + [{"actions": list(range(4000))}], 413, "actions in all"),
        ("/decide", {"actions": [*range(3000), "x" * 20_000]}, 413, "largest context or action"),
        ("/decide", [], 422, "1,000 items"),
        ("/decide", 7, 422, "body"),
        ("/decide", {"context": {}}, 422, "actions: Field required"),
        ("/decide", {"actions": "app"}, 422, "actions"),
        ("/decide", {"actions": [["a"]]}, 422, "each name"),
        ("/decide", {"actions": ["a", "a"]}, 422, "twice"),
        ("/decide", REQUEST | {"contxt": {}}, 422, "contxt"),
        ("/decide", REQUEST | {"context": {"a": [[[[[[1]]]]]]}}, 422, "levels"),
        ("/decide", b'{"context": {"a": 1e999}, "actions": ["a"]}', 422, "finite"),
        ("/decide", REQUEST | {"id": "x" * 257}, 422, "id"),
        ("/decide", [REQUEST, {"actions": []}], 422, "item 2, actions"),
        ("/decide", [REQUEST | {"id": "same"}, {"actions": ["a"], "id": "same"}], 409, "another"),
        ("/reward", {"id": "a"}, 422, "reward"),
        ("/reward", {"id": "a", "reward": "1"}, 422, "reward"),
        ("/reward", {"id": "a", "reward": 1e300}, 422, "reward"),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_a_bad_body_gets_its_cause_and_changes_nothing(ledger, path, body, status, cause):
    before = ledger.status, ledger.agent.rounds
    code, answer = call(make_app(ledger), path, body)
    assert (code, cause in answer["detail"]) == (status, True), answer
    assert (ledger.status, ledger.agent.rounds) == before


def test_a_body_that_stalls_is_given_up(monkeypatch):
    class Stalled:
        headers = {"content-type": "application/json"}  # noqa: RUF012

        async def stream(self):
            yield await asyncio.Future()

    monkeypatch.setattr(bodies, "MAX_SECONDS", 0.01)
    with pytest.raises(Exception, match="408"):
        asyncio.run(bodies.read(Stalled()))


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        (None, {"host": "127.0.0.1:8000"}, 200),
        (None, {"host": "[::1]:8000", "content_type": "Application/JSON; charset=utf-8"}, 200),
        (None, {"origin": "http://localhost:3000"}, 403),
        (None, {"origin": "null"}, 403),
        (None, {"host": "localhost.example.invalid"}, 403),
        (None, {"host": "[bad"}, 403),
        (None, {"content_type": "text/plain"}, 415),
        (TOKEN, {}, 401),
        (TOKEN, {"authorization": f"Bearer {TOKEN}x"}, 401),
        (TOKEN, {"authorization": f"Bearer {TOKEN}", "host": "example.invalid"}, 200),
    ],
)
def test_who_may_post(ledger, token, headers, status):
    before = len(ledger)
    assert call(make_app(ledger, token), "/decide", REQUEST, **headers)[0] == status
    assert len(ledger) == before + (status == 200)


def test_the_description_has_the_bodies_and_the_token(ledger):
    app = make_app(ledger, TOKEN)
    assert call(app, "/openapi.json")[0] == call(app, "/health")[0] == 401
    _, description = call(app, "/openapi.json", authorization=f"Bearer {TOKEN}")
    body = description["paths"]["/decide"]["post"]["requestBody"]["content"]["application/json"]
    assert body["schema"]["anyOf"][0]["properties"].keys() == {"context", "actions", "id", "slots"}
    assert description["security"] == [{"token": []}]


def test_concurrent_requests_are_one_batch_with_one_commit(ledger):
    before = ledger._store.state.events
    answers = together(make_app(ledger), [{"actions": [f"only {n}"]} for n in range(20)])
    assert [answer["action"] for _, answer in answers] == [f"only {n}" for n in range(20)]
    assert ledger._store.state.events == before + 1


def test_a_refused_request_fails_no_other_in_its_batch(ledger):
    mine, before = REQUEST | {"id": "mine"}, len(ledger)
    vast = REQUEST | {"context": {name: list(range(4000)) for name in "ab"}}
    requests = [mine, REQUEST, mine, vast, mine | {"actions": ["other"]}, [REQUEST, vast]]
    answers = together(make_app(ledger), requests)
    assert [status for status, _ in answers] == [200, 200, 200, 422, 409, 422]
    assert (answers[0], len(ledger)) == (answers[2], before + 2)


def test_overload_gets_a_503_and_not_a_queue(ledger, monkeypatch):
    monkeypatch.setattr(batcher, "MAX_WAITING", 5)
    app, before = make_app(ledger), len(ledger)
    assert [status for status, _ in together(app, [REQUEST] * 8)] == [200] * 5 + [503] * 3
    assert (call(app, "/decide", REQUEST)[0], len(ledger)) == (200, before + 6)


def test_a_full_ledger_gets_a_503_but_takes_rewards(ledger, monkeypatch):
    _, answer = call(app := make_app(ledger), "/decide", REQUEST)
    monkeypatch.setattr(ledger, "capacity", len(ledger))
    assert call(app, "/decide", REQUEST)[0] == 503
    events = [
        {"id": answer["id"], "reward": 1, "event": name} for name in ("click", "buy", "click")
    ]
    assert [each["counted"] for each in call(app, "/reward", events)[1]] == [True, True, False]


def test_health_is_answered_while_the_ledger_is_busy(ledger):
    answers = []
    with ledger._mutex:
        thread = threading.Thread(target=lambda: answers.append(call(make_app(ledger), "/health")))
        thread.start()
        thread.join(20)
        assert answers[0][1]["pending"] == len(ledger)


def test_a_retry_with_no_actions_is_answered_whatever_the_agent_knows_by_then():
    def trained(names):
        log = Log({"age": [20, 30, 40, 70]}, names * 2, [0, 1, 1, 0])
        warm_start(agent := SquareCB(Ridge(log.spec)), log)
        return agent

    request = {"id": "k", "context": {"age": 3}}
    with Ledger(trained(["a", "b"]), 600) as ledger:
        first = call(app := make_app(ledger), "/decide", request)
        assert call(app, "/decide", {"context": {"age": 3}, "actions": ["c"]})[0] == first[0] == 200
        assert call(app, "/decide", request) == first
        ledger.agent = trained(["a", "d"])
        assert call(app, "/decide", request) == first
        assert call(app, "/decide", request | {"actions": ["a"]})[0] == 409


def test_a_request_twice_in_one_list_is_decided_once():
    with Ledger(Bandit(), 600) as ledger:
        app, request = make_app(ledger), REQUEST | {"id": "k"}
        status, answers = call(app, "/decide", [request, REQUEST, request])
        assert (status, answers[2], len(ledger)) == (200, answers[0], 2)


def test_slates_and_single_actions_are_served_side_by_side(ledger):
    app, slate = make_app(ledger), REQUEST | {"slots": 2, "id": "slate"}

    async def both():
        return await asyncio.gather(*(send(app, "/decide", body) for body in (slate, REQUEST)))

    (_, answer), (_, single) = asyncio.run(both())
    assert (sorted(answer["action"]), answer["propensity"][1]) == (["app", "video"], 1)
    assert single["action"] in REQUEST["actions"]
    assert call(app, "/decide", slate) == (200, answer)
    assert call(app, "/decide", slate | {"slots": 1})[0] == 409
    for wrong in (REQUEST | {"slots": 3}, [REQUEST, REQUEST | {"slots": 2}]):
        assert call(app, "/decide", wrong)[0] == 422
    reward = {"id": "slate", "reward": 1}
    assert call(app, "/reward", reward)[0] == 422
    assert call(app, "/reward", reward | {"place": 1})[1] == {"id": "slate", "counted": True}
    unseen = reward | {"reward": None}
    assert call(app, "/reward", unseen | {"id": single["id"]})[0] == 422
    _, answers = call(app, "/reward", [unseen | {"place": 0}, reward | {"id": single["id"]}])
    assert [answer["counted"] for answer in answers] == [True, True]
