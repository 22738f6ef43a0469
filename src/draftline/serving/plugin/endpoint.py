"""Connects the plugin's parts to vLLM's API server, as one of its endpoint plugins."""

import asyncio
import atexit
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from huggingface_hub import try_to_load_from_cache
from vllm.logger import init_logger
from vllm.v1.metrics.prometheus import get_prometheus_registry

from draftline.recorded.weights import identities_in
from draftline.serving.plugin import NAME, metrics
from draftline.serving.plugin.checks import Refused
from draftline.serving.plugin.metrics import History, Reading
from draftline.serving.plugin.protocol import STATUS_ROUTE, SWAP_ROUTE, Recording, ServerStatus, Settings, SwapRequest
from draftline.serving.plugin.recorder import Recorder
from draftline.serving.plugin.swapping import Swapper
from draftline.serving.plugin.writer import Writer

logger = init_logger("vllm.draftline")

_METHODS = ("dflash", "dspark")
_WATCH_SECONDS = 10


class Endpoint:
    name = NAME
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.get(STATUS_ROUTE)(self.status)
        app.post(SWAP_ROUTE)(self.swap)
        app.exception_handler(Refused)(lambda _, refusal: JSONResponse({"detail": str(refusal)}, 400))

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """vLLM awaits this before it accepts a request. A setting that is not valid ends the start."""
        self._settings = Settings.model_validate({name: value for name, value in os.environ.items() if value})
        self._started_at, config = time.time(), engine_client.vllm_config
        self._history, self._speculation = History(Reading(self._started_at)), config.speculative_config
        self._target, folder = config.model_config.model, _folder_of(config.model_config)
        self._weights = (folder and identities_in(folder)) or [self._target]
        self._drafters, self._record = (
            path and path.expanduser().resolve() for path in (self._settings.drafters, self._settings.record)
        )
        if self._drafters:
            self._drafters.mkdir(parents=True, exist_ok=True)
        self._swapper = await self._start_swapper(engine_client)
        if self._record:
            self._start_recording(engine_client, self._record)
        if self._speculation:
            self._watcher = asyncio.create_task(self._watch())

    async def status(self) -> ServerStatus:
        """Says which drafter the server has, how well it is doing, and what has been recorded."""
        state = self._swapper and await self._swapper.state()
        now, outcomes = await asyncio.to_thread(metrics.read_counters, get_prometheus_registry())
        swap = state.counters if state else Reading(self._started_at)
        self._history.mark(swap)
        self._history.add(now)
        settings, since_swap = self._settings, now.since(swap)
        recording = Recording(folder=str(self._record), share=settings.share, quota=settings.quota, requests=outcomes)
        status = ServerStatus(
            target=self._target,
            target_weights=self._weights,
            speculative_tokens=self._speculation.num_speculative_tokens if self._speculation else 0,
            started_at=self._started_at,
            acceptance_length=self._history.live(now, swap),
            rounds=since_swap.rounds,
            accepted_tokens=since_swap.accepted_tokens,
            history=self._history.points(now),
            drafter=state.drafter if state else None,
            command_line_drafter=str(self._swapper.first) if self._swapper else None,
            swaps=state.swaps if state else [],
            drafters_folder=str(self._drafters) if self._drafters else None,
            recording=recording if self._record else None,
        )
        _publish(status)
        return status

    async def swap(self, request: SwapRequest) -> ServerStatus:
        """Replaces the drafter with one from the server's folder of drafters."""
        if not self._swapper:
            raise Refused("The server has no drafter that can be swapped. Restart it with its first one.")
        await asyncio.shield(self._swapper.swap(request))  # A client that goes away must not leave half a swap.
        return await self.status()

    async def _start_swapper(self, engine: Any) -> Swapper | None:
        if not (self._speculation and self._speculation.method in _METHODS):
            return None
        config = self._speculation.draft_model_config
        try:
            first = _folder_of(config) or Path(config.model)
            swapper = Swapper(engine, first, self._drafters, self._weights, _counters)
        except Exception:  # vLLM serves drafters of other makes too.
            logger.exception("The drafter %s is served, but it can't be swapped.", config.model)
            return None
        await swapper.start(str(first) if Path(config.model).is_dir() else config.model)
        return swapper

    def _start_recording(self, engine: Any, folder: Path) -> None:
        def count(outcome: str) -> None:
            metrics.REQUESTS.labels(outcome).inc()

        writer = Writer(folder, self._settings.quota, count)
        atexit.register(writer.close)
        engine.generate = Recorder(self._weights, self._settings.share, writer.add, count).around(engine.generate)
        logger.info("Recording the tokens of prompts and responses in %s.", folder)

    async def _watch(self) -> None:
        """Keeps the history and the gauges current while nobody asks for the status."""
        while True:
            try:
                status = await self.status()
                drafter, has_enough = status.drafter, status.rounds >= metrics.ENOUGH_ROUNDS
                if self._swapper and drafter and has_enough and not drafter.promoted_acceptance_length:
                    await self._swapper.promote(drafter, status.acceptance_length)
            except Exception as error:
                logger.warning_once("The live acceptance can't be read: %s", repr(error))
            await asyncio.sleep(_WATCH_SECONDS)


async def _counters() -> Reading:
    return (await asyncio.to_thread(metrics.read_counters, get_prometheus_registry()))[0]


def _publish(status: ServerStatus) -> None:
    metrics.ACCEPTANCE.set(status.acceptance_length or math.nan)
    if drafter := status.drafter:
        metrics.PROMOTED.set(drafter.promoted_acceptance_length or math.nan)
        metrics.LAST_SWAP.set(drafter.swapped_at)


def _folder_of(config: Any) -> Path | None:
    """Returns the folder from which vLLM has loaded a model, which may be in the Hub's cache."""
    if Path(config.model).is_dir():
        return Path(config.model).resolve()
    with suppress(ValueError):  # It may be a single file, or a URL.
        if isinstance(cached := try_to_load_from_cache(config.model, "config.json", revision=config.revision), str):
            return Path(cached).parent
    return None
