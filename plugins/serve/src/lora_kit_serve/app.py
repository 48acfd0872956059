"""The endpoints."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Send

from lora_kit_serve.bodies import Body, ChatBody, Json, TextBody
from lora_kit_serve.catalog import Catalog
from lora_kit_serve.constraints import constraint_options
from lora_kit_serve.decoding import Decoding
from lora_kit_serve.errors import ApiError, brief
from lora_kit_serve.fields import parse_body, read_object
from lora_kit_serve.jobs import Job
from lora_kit_serve.metrics import Metrics
from lora_kit_serve.parts import PartReader
from lora_kit_serve.prompts import Prompt, Prompter
from lora_kit_serve.replies import ChatReply, Reply, TextReply
from lora_kit_serve.response_reply import ResponseReply
from lora_kit_serve.responses import NAMES, as_chat
from lora_kit_serve.runner import Runner
from lora_kit_serve.transport import FIELD_NAMES, Gate, WhileConnected, error_response, read_body

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy may hold the events back


@dataclass(frozen=True)
class Endpoints:
    catalog: Catalog
    prompter: Prompter
    decoding: Decoding
    runner: Runner
    metrics: Metrics
    preparing: Executor  # parses and tokenises, so that a long request holds up no stream
    separates_reasoning: bool
    created: int = field(default_factory=lambda: int(time.time()))

    def app(self, key: str | None, origins: Sequence[str]) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_such_route})
        app.add_middleware(Gate, key=key, origins=origins, metrics=self.metrics)
        if origins:  # outside the gate, since a browser's preflight has no key
            app.add_middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )
        app.get("/health")(self.health)
        app.get("/metrics")(self.read_metrics)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.post("/v1/responses")(self.respond)
        return app

    async def health(self) -> Response:
        if not self.runner.thread.is_alive():
            raise ApiError("The engine has stopped. Restart the server.", status=503)
        return JSONResponse({"status": "ok"})

    async def read_metrics(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self.metrics.registry), headers={"Content-Type": media_type})

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._card, self.catalog.names()))})

    async def model(self, name: str) -> Response:
        with self.catalog.using(name):
            return JSONResponse(self._card(name))

    async def chat(self, request: Request) -> Response:
        given = await self._prepare(read_object, await read_body(request, self.prompter.takes_images))
        return await self._answer(request, given, ChatBody, lambda job, body: ChatReply(job, self._readers(job, body)))

    async def complete(self, request: Request) -> Response:
        given = await self._prepare(read_object, await read_body(request))
        return await self._answer(request, given, TextBody, lambda job, _: TextReply(job))

    async def respond(self, request: Request) -> Response:
        given = await self._prepare(read_object, await read_body(request, self.prompter.takes_images))
        request.scope[FIELD_NAMES] = NAMES

        def reply(job: Job, body: ChatBody) -> ResponseReply:
            return ResponseReply(job, self._readers(job, body, separates=True)[0], given)

        return await self._answer(request, await self._prepare(as_chat, given), ChatBody, reply)

    async def _prepare(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self.preparing, function, *arguments)

    async def _answer(
        self, request: Request, given: Json, kind: type[Body], reply_to: Callable[[Job, Any], Reply | ResponseReply]
    ) -> Response:
        body, options = await self._prepare(parse_body, given, kind, self.decoding.fields)
        own, field = constraint_options(body, self.prompter.call_format, self.decoding.fields)
        if own and "schema" in options:
            raise ApiError(f"{field} and schema do not go together. Give one of them.", field)
        is_fixed = bool(body.max_new_tokens or body.ignore_eos or options.get("steps"))
        count = body.n * (len(body.prompt) if isinstance(body, TextBody) else 1)

        async def respond(send: Send) -> None:
            with contextlib.ExitStack() as held:
                name, adapter = held.enter_context(self.catalog.using(body.model))
                job = Job(name, adapter, own | options, body.seed, body.n, is_fixed, body.alternatives)
                held.enter_context(self.runner.room_for(job, count))
                job.prompts = await self._prompts(body)
                await self.decoding.check_constraint(job.options, field)
                self.runner.submit(job)
                await job.accepted()
                reply = reply_to(job, body)
                if body.stream:
                    events = reply.events(body.stream_options.include_usage)
                    await StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream").stream_response(send)
                    return
                whole = await reply.whole()
            await JSONResponse(whole)(request.scope, request.receive, send)

        return WhileConnected(respond)

    async def _prompts(self, body: Body) -> list[Prompt]:
        """One at a time, so that other requests come in between, and a client that leaves stops the rest."""
        if isinstance(body, TextBody):
            return [await self._prepare(self.prompter.text, body, index) for index in range(len(body.prompt))]
        return [await self._prepare(self.prompter.chat, body)]

    def _readers(self, job: Job, body: ChatBody, separates: bool = False) -> list[PartReader]:
        """Under a constraint the content must be only what was asked for, so reasoning is always apart."""
        is_apart = separates or self.separates_reasoning or self.decoding.is_constrained(job.options)
        tags = self.prompter.reasoning_tags if is_apart else ()
        return [PartReader(tags, self.prompter.call_reader(body)) for _ in range(body.n)]

    def _card(self, name: str) -> Json:
        base = self.catalog.base
        parent = base if name != base and base in self.catalog.names() else None
        facts = {"parent": parent, "max_model_len": self.prompter.max_length}  # as vLLM has
        return {"id": name, "object": "model", "created": self.created, "owned_by": "lora-kit", **facts}


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"There is no {request.method} {brief(request.scope['path'])}. Use POST /v1/chat/completions, "
        "POST /v1/responses, POST /v1/completions or GET /v1/models."
    )
    return error_response(ApiError(message, status=error.status_code, headers=error.headers))
