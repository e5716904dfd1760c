"""Who may call the server: programs on this machine, or anyone who has its token."""

import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

TOKEN, MIN_TOKEN = "TORCHCB_TOKEN", 16


def is_loopback(host: str) -> bool:
    """No name is looked up, since one may point elsewhere tomorrow."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_access(host: str, token: str | None) -> None:
    """Refuse to listen beyond this machine without a token, or with one that could be guessed."""
    advice = f"set {TOKEN} to at least {MIN_TOKEN} random ASCII characters, with no spaces"
    if token is None and not is_loopback(host):
        raise ValueError(f"--host: {host!r} is not loopback, so it needs a token; {advice}")
    if token is not None and (len(token) < MIN_TOKEN or not all("!" <= c <= "~" for c in token)):
        raise ValueError(f"token: {advice}")


class Guard:
    """Refuses a request before its body is read."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(dict(scope["headers"])) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, headers: dict[bytes, bytes]) -> JSONResponse | None:
        if b"origin" in headers:  # a browser adds it to every POST
            return JSONResponse({"detail": "Origin: web pages may not call this server"}, 403)
        if self.token is not None:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, self.token.encode()):
                detail = "Authorization: expected Bearer and the server's token"
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        elif not _names_loopback(headers.get(b"host", b"localhost")):
            # A page can point its own name at 127.0.0.1, and then read what its GETs return.
            detail = f"Host: expected localhost or a loopback address; for any other, set {TOKEN}"
            return JSONResponse({"detail": detail}, 403)
        return None


@lru_cache(16)
def _names_loopback(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit("//" + host.decode("ascii")).hostname or "")
    except ValueError:
        return False
