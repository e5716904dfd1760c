"""Listen, serve until a signal comes, and then finish the requests in progress."""

import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from torchcb.serving.server.bodies import MAX_SECONDS

#: Beyond this many open connections, uvicorn answers 503.
MAX_CONNECTIONS = 1000


def bind(host: str, port: int) -> socket.socket:
    """Take the address. Connections are refused until `run`."""
    host = "127.0.0.1" if host == "localhost" else host
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ValueError(f"--port: cannot listen on port {port} of {host}: {error}") from None
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run(app: ASGIApp, listener: socket.socket, announcement: str) -> None:
    """Returns after SIGTERM or Ctrl-C. Once the announcement is printed, requests are taken."""
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=2 * MAX_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which would skip the last checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    listener.listen(config.backlog)
    print(announcement, flush=True)
    server.run([listener])
