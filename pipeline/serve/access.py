"""Who may talk to the server: checks of Host, Origin and the token."""

from __future__ import annotations

import contextlib
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hopline.serve.settings import Settings

_PROBES = ("/healthz", "/readyz")
_GUARDED = ("/v1/", "/metrics")  # the studio's own files hold nothing private


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access:
    """Middleware that answers a request which is not allowed, before any route sees it."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._token = app, settings.token
        self._hosts = {host.lower() for host in settings.hosts}
        self._origins = {origin.lower().rstrip("/") for origin in settings.origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (problem := self._problem(HTTPConnection(scope))):
            await PlainTextResponse(*problem)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _knows(self, host: str) -> bool:
        """A name that the server does not know may be another site's, rebound to this address."""
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if "@" in host:
                return False
            if is_loopback(name) or name in self._hosts:
                return True
            ipaddress.ip_address(name)  # raises for a name. An address cannot be rebound
            return bool(self._token)
        return False

    def _problem(self, request: HTTPConnection) -> tuple[str, int] | None:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        host, origin = (request.headers.get(name, "").lower() for name in ("host", "origin"))
        if not self._knows(host) and not (self._token and path in _PROBES):
            return "This Host is not allowed. Start the server with --allow-host NAME.", 403
        if origin and origin not in {f"http://{host}", f"https://{host}", *self._origins}:
            return "This Origin is not allowed. Start the server with --allow-origin URL.", 403
        is_embedded = request.headers.get("sec-fetch-site") == "cross-site" and not origin
        if is_embedded and path.startswith("/v1/"):  # as an image is, which sends no Origin
            return "Another site's page may not ask for this. Open it directly.", 403
        if self._token and path.startswith(_GUARDED):
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            given = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
            pasted = given.strip().encode(errors="replace")  # a copy often takes a space along
            if not secrets.compare_digest(pasted, self._token.encode()):
                return "The token is missing or wrong. Send it as a Bearer, or as ?token=.", 401
        return None
