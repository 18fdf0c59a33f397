"""The server's routes, and the limits on what it takes in."""

import asyncio
import contextvars
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from scanshard.commands.serving.answering import Answerer
from scanshard.commands.serving.answers import Answer
from scanshard.commands.serving.batching import Batcher
from scanshard.commands.serving.uploads import Instance
from scanshard.support.config.options import ServeOptions
from scanshard.support.errors import ScanshardError

UPLOAD_ROUTE = "/upload"
MOST_INSTANCES = 1000  # in a request
BODIES_HELD = 4  # all bodies together may be so many times the largest
IDLE_SECONDS, BODY_SECONDS = 30, 600  # that a body may pause, and take in all
_LARGE_AT_ONCE = 2  # series, volumes or slides, each of which may take a gigabyte


class Routes:
    """Its counts change only on the event loop. All other work is done by its threads."""

    def __init__(self, answerer: Answerer, options: ServeOptions) -> None:
        self._answerer, self._most_requests, self._most_bytes = answerer, options.queue, int(options.max_mb * 1e6)
        self._small, self._large = ThreadPoolExecutor(), ThreadPoolExecutor(_LARGE_AT_ONCE)
        self._batcher, self._requests, self._bytes = Batcher(partial(self._run, self._small), answerer.batch_size), 0, 0
        routes = [
            Route(os.environ.get("AIP_HEALTH_ROUTE") or "/health", self._health),
            Route(os.environ.get("AIP_PREDICT_ROUTE") or "/predict", self._admitting(self._predict), methods=["POST"]),
            Route(UPLOAD_ROUTE, self._admitting(self._upload), methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for threads in (self._small, self._large):
            threads.shutdown(cancel_futures=True)

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"model": self._answerer.name})

    async def _predict(self, request: Request, body: bytes) -> Response:
        try:
            instances = (given := json.loads(body))["instances"]
        except (ValueError, TypeError, KeyError, RecursionError):
            instances = None
        if not isinstance(instances, list):
            raise HTTPException(400, f'Send {{"instances": [{{"b64": FILE}}]}} as JSON, or the file to {UPLOAD_ROUTE}.')
        if given.get("parameters"):
            raise HTTPException(400, "This server takes no parameters. Give those options to `scanshard serve`.")
        if len(instances) > MOST_INSTANCES:
            raise HTTPException(413, f"A request may hold {MOST_INSTANCES:,} instances. Send fewer at once.")
        # A long request takes its turn with the others, and does not fill their queue.
        turns = asyncio.Semaphore(2 * self._answerer.batch_size)

        async def answer(given: Any) -> Answer:
            try:
                async with turns:
                    return await self._answer(Instance.parse(given))
            except ScanshardError as error:
                return {"error": str(error)}

        return JSONResponse({"predictions": await asyncio.gather(*map(answer, instances))})

    async def _upload(self, request: Request, body: bytes) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the file itself as the body, as `curl --data-binary @FILE` does.")
        found = await self._answer(Instance("bytes", body, request.query_params.get("name", "")))
        return JSONResponse(found, 422 if found.keys() == {"error"} else 200)

    async def _answer(self, instance: Instance) -> Answer:
        if self._answerer.may_join(instance):
            return await self._batcher(instance)
        return (await self._run(self._large, [instance]))[0]

    async def _run(self, threads: ThreadPoolExecutor, instances: list[Instance]) -> list[Answer]:
        """A context of its own takes with it the names that the headers held."""
        run = contextvars.Context().run
        return await asyncio.get_running_loop().run_in_executor(threads, run, self._answerer.answers, instances)

    def _admitting(self, handle: Callable[[Request, bytes], Any]) -> Callable[[Request], Any]:
        """Refuses a request that passes a limit, before its body is read if its length is stated."""

        async def endpoint(request: Request) -> Response:
            if self._requests >= self._most_requests:
                raise _busy()
            pieces, held, received = list[bytes](), 0, 0
            self._requests += 1
            try:
                held += self._hold(held, int(request.headers.get("content-length", 0)))
                async with asyncio.timeout(BODY_SECONDS), asyncio.timeout(IDLE_SECONDS) as pause:
                    async for piece in request.stream():
                        held += self._hold(held, received := received + len(piece))
                        pieces.append(piece)
                        pause.reschedule(asyncio.get_running_loop().time() + IDLE_SECONDS)
                body = b"".join(pieces)
                pieces.clear()
                return await handle(request, body)
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(408, "The body did not arrive in time. Send it again.") from None
            finally:
                self._requests, self._bytes = self._requests - 1, self._bytes - held

        return endpoint

    def _hold(self, held: int, size: int) -> int:
        """Makes room for a body of this size. Returns how many bytes that adds to those that it `held`."""
        if size > self._most_bytes:
            raise HTTPException(413, f"A body may have {self._most_bytes / 1e6:g} MB. Send less, or raise --max-mb.")
        if self._bytes + (more := max(size - held, 0)) > BODIES_HELD * self._most_bytes:
            raise _busy()
        self._bytes += more
        return more


def _busy() -> HTTPException:
    return HTTPException(503, "The server is busy. Send the request again in a moment.", {"Retry-After": "1"})


def _refusal(request: Request, error: Any) -> Response:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
