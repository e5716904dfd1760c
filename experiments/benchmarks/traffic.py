"""Servers on loopback, a light HTTP client for them, and visitors to a news site."""

import asyncio
import json
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

HOST = "127.0.0.1"
SERVE = (sys.executable, "-m", "torchcb", "serve")
TOPICS = ("sport", "politics", "science", "culture", "travel", "food")
ARTICLES = [{"id": f"a{number}", "topic": TOPICS[number % 6]} for number in range(60)]


def visit(rng: random.Random, users: int = 50_000) -> dict[str, Any]:
    """A request with ten candidates."""
    user = rng.randrange(users)
    context = {"user": f"u{user}", "segment": f"s{user % 10}", "hour": rng.randrange(24)}
    return {"context": context, "actions": rng.sample(ARTICLES, 10)}


def click_rate(context: dict[str, Any], article: str) -> float:
    number = int(article[1:])
    return 0.05 + 0.02 * (number % 5) + 0.2 * (int(context["segment"][1:]) % 6 == number % 6)


@contextmanager
def started(*command: Any) -> Iterator[tuple[subprocess.Popen, int]]:
    """A server that takes --port 0 and prints its address, with the port that it got."""
    arguments = [*map(str, command), "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            line = next((line for line in server.stdout if line.startswith("Serving on")), None)
            if line is None:
                raise SystemExit("The server did not start.")
            yield server, int(line.rpartition(":")[2])
        finally:
            server.terminate()


class Connection:
    """One kept-alive connection. A client library would use more of the machine than the server."""

    def __init__(self, port: int) -> None:
        self.port = port

    async def __aenter__(self) -> "Connection":
        self.reader, self.writer = await asyncio.open_connection(HOST, self.port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.writer.close()

    async def call(self, path: str, body: Any = None) -> Any:
        """A POST, or with no body a GET. Any status but 200 is an error."""
        text = "" if body is None else json.dumps(body)
        self.writer.write(
            f"{'POST' if text else 'GET'} {path} HTTP/1.1\r\nHost: {HOST}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        head = await self.reader.readuntil(b"\r\n\r\n")
        size = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0])
        answer = await self.reader.readexactly(size)
        if head[9:12] != b"200":
            raise RuntimeError(f"{path}: {head[9:12].decode()} {answer.decode()}")
        return json.loads(answer)
