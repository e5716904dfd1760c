"""Vowpal Wabbit behind FastAPI and uvicorn, with no checks, no log and nothing on disk."""

import argparse
import itertools
import random
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic_core import from_json, to_json
from vowpalwabbit import Workspace

app, ids, pending = FastAPI(), itertools.count(), {}
workspace = Workspace("--cb_explore_adf --squarecb -q ::", quiet=True)


def features(columns: dict) -> str:
    return " ".join(f"{k}={v}" if isinstance(v, str) else f"{k}:{v}" for k, v in columns.items())


@app.post("/decide")
async def decide(request: Request) -> Response:
    body = from_json(await request.body())
    lines = [f"shared |U {features(body['context'])}"]
    lines += [f"|A {features(action)}" for action in body["actions"]]
    probs = workspace.predict(lines)
    (index,) = random.choices(range(len(probs)), probs)
    pending[id := str(next(ids))] = lines, index, probs[index]
    answer = {"id": id, "action": body["actions"][index]["id"], "propensity": probs[index]}
    return Response(to_json(answer), media_type="application/json")


@app.post("/reward")
async def reward(request: Request) -> Response:
    body = from_json(await request.body())
    lines, index, propensity = pending.pop(body["id"])
    lines[1 + index] = f"0:{-body['reward']}:{propensity} {lines[1 + index]}"
    workspace.learn(lines)
    return Response(to_json({"id": body["id"], "counted": True}), media_type="application/json")


async def shortcut(scope: dict, receive: Any, send: Any) -> None:
    """Past FastAPI's routing, as torchcb goes."""
    route = {"/decide": decide, "/reward": reward}.get(scope.get("path"))
    await (await route(Request(scope, receive)) if route else app)(scope, receive, send)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--shortcut", action="store_true")
    args = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", args.port))
    print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    options = {"access_log": False, "proxy_headers": False, "server_header": False}
    config = uvicorn.Config(shortcut if args.shortcut else app, log_level="warning", **options)
    uvicorn.Server(config).run([listener])
