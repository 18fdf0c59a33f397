"""Joins the calls that arrive together into batches, and shares open models among a server's threads."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Any

from scanshard.models.running import Arrays, Forward
from scanshard.prediction.ensemble import Member
from scanshard.prediction.runtime import Runtime
from scanshard.training.card import Embed
from scanshard.training.encoders import Embedder

LANES = 2  # batches under way, so that one is read while the model runs on another


class Batcher:
    """A call starts at once if a lane is free. Those that arrive meanwhile make the next batch, so none waits idly."""

    def __init__(self, run: Callable[[list[Any]], Awaitable[list[Any]]], size: int) -> None:
        self._run, self._size = run, size
        self._waiting, self._lanes = list[tuple[Any, asyncio.Future[Any]]](), set[asyncio.Task[None]]()

    async def __call__(self, item: Any) -> Any:
        self._waiting.append((item, result := asyncio.get_running_loop().create_future()))
        if len(self._lanes) < LANES:
            self._lanes.add(asyncio.create_task(self._lane()))
        return await result

    async def _lane(self) -> None:
        try:
            while batch := self._waiting[: self._size]:
                del self._waiting[: self._size]
                for (_, result), own in zip(batch, await self._run([item for item, _ in batch]), strict=True):
                    if not result.cancelled():
                        result.set_result(own)
        finally:
            self._lanes.discard(asyncio.current_task())


class SharedRuntime:
    """A `Runtime` whose models are opened once, and may be called from any thread."""

    host, hosts = 0, 1

    def __init__(self, runtime: Runtime, members: Sequence[Member]) -> None:
        self._size = runtime.batch_size(members[0].card.preprocessing.batch_size)
        self.precision, self.backend, self.pads = runtime.precision, runtime.backend, runtime.pads
        self._turn = nullcontext() if members[0].packaged else threading.Lock()  # Keras takes one call at a time
        self._predictors = {own.folder: self._in_turn(runtime.predictor(own, own.embed)) for own in members}
        self._stages = {own.folder: self._in_turn(runtime.second_stage(own)) for own in members if own.stage}

    def wait_for_hosts(self) -> None:
        pass

    def batch_size(self, for_each_replica: int) -> int:
        return self._size

    def predictor(self, member: Member, embed: Embed) -> Forward:
        return self._predictors[member.folder]

    def second_stage(self, member: Member) -> Forward:
        return self._stages[member.folder]

    def embedder(self, embedder: Embedder) -> Forward:
        raise NotImplementedError

    def logits(self, member: Member) -> Forward:
        raise NotImplementedError

    def _in_turn(self, forward: Forward) -> Forward:
        def run(batch: Arrays) -> Arrays:
            with self._turn:
                return forward(batch)

        return run
