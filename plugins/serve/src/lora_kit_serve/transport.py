"""HTTP below the endpoints: who may ask, the body's limits, clients that leave, and a log line for each request."""

import asyncio
import hmac
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lora_kit.commands import log
from lora_kit_serve.errors import ApiError, brief, server_error
from lora_kit_serve.metrics import Metrics

MOST_BYTES, MOST_BYTES_WITH_IMAGES, BODY_SECONDS = 4 << 20, 32 << 20, 60
FIELD_NAMES = "field_names"  # in a request's scope: what its endpoint calls the fields that errors name
_CLIENT_LEFT = 499  # as nginx logs it


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, error.headers)


class Gate:
    """Middleware that checks the key before anything is read, and lets no exception out but as an OpenAI error."""

    def __init__(self, app: ASGIApp, key: str | None, origins: Sequence[str], metrics: Metrics) -> None:
        self._app, self._key, self._origins, self._metrics = app, key, origins, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, is_whole, started = None, False, time.monotonic()

        async def noting(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            if self._key:
                self._check_key(scope, self._key)
            else:
                self._check_origin(scope)
            await self._app(scope, receive, noting)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else server_error(error)
            if status is None:
                await error_response(refusal.renamed(scope.get(FIELD_NAMES, {})))(scope, receive, noting)
        path, status = getattr(scope.get("route"), "path", "other"), status if is_whole else _CLIENT_LEFT
        self._metrics.requests.labels(path, status).inc()
        if path not in ("/health", "/metrics"):
            log.info(f"{scope['method']} {scope['path'][:80]!a} {status} in {time.monotonic() - started:.2f} s")

    def _check_origin(self, scope: Scope) -> None:
        """Browsers name the page that sends a request, and other clients send no such header."""
        origin = Headers(scope=scope).get("origin")
        own = [f"http://{host}:{scope['server'][1]}" for host in ("localhost", "127.0.0.1", "[::1]")]
        if origin is not None and "*" not in self._origins and origin.lower() not in (*own, *self._origins):
            message = f"Web pages from {brief(origin)} may not use this server. Its operator can give --allow-origin."
            raise ApiError(message, status=403, code="origin_not_allowed")

    def _check_key(self, scope: Scope, key: str) -> None:
        if scope["path"] == "/health":
            return
        scheme, _, sent = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(sent.strip().encode(), key.encode()):
            message = "The API key is missing or wrong. Send the server's as 'Authorization: Bearer KEY'."
            raise ApiError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, takes_images: bool = False) -> bytes:
    # A web page can post other types to a local server without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("The body must be JSON. Send the header 'Content-Type: application/json'.", status=415)
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    _check_size(declared, limit := MOST_BYTES_WITH_IMAGES if takes_images else MOST_BYTES)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), limit)
    except TimeoutError:
        message = f"The body did not arrive within {BODY_SECONDS} seconds. Send it again."
        raise ApiError(message, status=408, headers={"Connection": "close"}) from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is over the limit of {limit >> 20} MiB. Shorten it."
        raise ApiError(message, status=413, code="request_too_large")


class WhileConnected(Response):
    """Runs `respond` until it is done or the client leaves. Starlette would notice that only at the next write."""

    def __init__(self, respond: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work, leaving = asyncio.create_task(self._respond(send)), asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            leaving.cancel()
            await asyncio.wait([work, leaving])
        if not work.cancelled():
            work.result()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
