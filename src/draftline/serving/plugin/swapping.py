"""Swaps the drafter on every rank, and remembers it for the next start."""

import asyncio
import fcntl
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from vllm.logger import init_logger

from draftline.recorded.weights import identities_in
from draftline.serving.plugin.checks import Outline, Refused, checked_drafter
from draftline.serving.plugin.metrics import Reading
from draftline.serving.plugin.protocol import COPY_NAME, Served, SwapRequest

logger = init_logger("vllm.draftline")  # vLLM shows only the loggers under its own name.

_SWAPS_KEPT = 100


class State(BaseModel, frozen=True):
    """The workers hold this while the server runs, and served.json holds it for the next start."""

    format: Literal[1] = 1
    started_with: list[str]  # the identities of the drafter on the command line
    swaps: list[Served]
    counters: Reading  # at the last swap, or at the start

    @property
    def drafter(self) -> Served:
        return self.swaps[-1]


class Swapper:
    def __init__(
        self,
        engine: Any,
        first: Path,  # the folder of the drafter on the command line
        drafters: Path | None,
        target: Collection[str],
        read_counters: Callable[[], Awaitable[Reading]],
    ) -> None:
        self._engine, self.first, self._drafters = engine, first, drafters
        self._target, self._read_counters = target, read_counters
        self._outline = Outline.read(first)

    async def start(self, source: str) -> None:
        """Loads the drafter that the server last had, unless its command line now names another one."""
        async with self._locked():
            if await self._call("recall"):  # Another API process of this server has done so.
                return
            first = Served(name=None, path=str(self.first), source=source, swapped_at=time.time())
            state = State(started_with=identities_in(self.first), swaps=[first], counters=Reading(time.time()))
            try:
                state = await self._restored(state)
            except (Refused, OSError, ValueError) as error:
                logger.error("The last drafter can't be restored, so the server has %s. %s", source, error)
            await self._call("remember", state.model_dump_json())

    async def state(self) -> State:
        return State.model_validate_json(await self._call("recall"))

    async def swap(self, request: SwapRequest) -> None:
        async with self._locked():
            state, promoted = await self.state(), request.promoted_acceptance_length
            folder = await self._checked(request.name)
            try:
                await asyncio.to_thread(self._store, state)
            except OSError as error:
                raise Refused(f"A restart would undo it, because the server can't note it: {error}") from error
            if request.name == state.drafter.name and COPY_NAME.fullmatch(request.name):  # The weights are the same.
                await self._keep(_promoted(state, promoted or state.drafter.promoted_acceptance_length))
                return
            pause = await self._load(folder, instead_of=state.drafter)
            served = Served(
                name=request.name,
                path=str(folder),
                source=request.source or str(folder),
                swapped_at=time.time(),
                promoted_acceptance_length=promoted,
                pause_seconds=pause,
            )
            swaps = [*state.swaps, served][-_SWAPS_KEPT:]
            await self._keep(State(started_with=state.started_with, swaps=swaps, counters=await self._read_counters()))
            logger.info("Swapped the drafter for %s, with a pause of %.2f s.", folder, pause)

    async def promote(self, drafter: Served, acceptance_length: float | None) -> None:
        """Gives a drafter the figure with which its live acceptance is compared, if it is still being served."""
        async with self._locked():
            if (state := await self.state()).drafter == drafter:
                await self._keep(_promoted(state, acceptance_length))

    async def _restored(self, fresh: State) -> State:
        if not (self._drafters and (file := self._drafters / "served.json").exists()):
            return fresh
        stored = State.model_validate_json(file.read_bytes())
        if {*stored.started_with}.isdisjoint(fresh.started_with):
            return fresh.model_copy(update={"swaps": [*stored.swaps, fresh.drafter][-_SWAPS_KEPT:]})
        if stored.drafter.name:
            await self._load(folder := await self._checked(stored.drafter.name), instead_of=fresh.drafter)
            logger.info("Restored %s, the drafter that this server last had.", folder)
        else:
            folder = self.first
        drafter = stored.drafter.model_copy(update={"path": str(folder)})  # It may have been moved.
        return fresh.model_copy(update={"swaps": [*stored.swaps[:-1], drafter]})

    async def _checked(self, name: str) -> Path:
        if not self._drafters:
            raise Refused("The server was given no folder of drafters. Start it with DRAFTLINE_DRAFTERS=FOLDER.")
        folder = await asyncio.to_thread(checked_drafter, self._drafters, name, self._outline, self._target)
        if obstacle := await self._call("obstacle", str(folder)):
            raise Refused(obstacle)
        return folder

    async def _load(self, folder: Path, instead_of: Served) -> float:
        """Returns the seconds for which the engine took no step."""
        began = time.perf_counter()
        try:
            await self._call("load", str(folder))
        except Exception as error:  # vLLM passes on a worker's error as a plain Exception.
            await self._call("load", instead_of.path)
            raise Refused(f"A worker could not load the drafter, so the earlier one is back. {error}") from error
        return time.perf_counter() - began

    async def _keep(self, state: State) -> None:
        await self._call("remember", state.model_dump_json())
        try:
            await asyncio.to_thread(self._store, state)
        except OSError as error:
            logger.error("A restart will not know of this drafter, because served.json can't be written: %s", error)

    def _store(self, state: State) -> None:
        if self._drafters:
            with (draft := self._drafters / ".served.json.draft").open("w", encoding="utf-8") as file:
                file.write(state.model_dump_json(indent=2))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._drafters / "served.json")

    async def _call(self, method: str, *arguments: str) -> Any:
        """Runs a function of `worker` on every rank, and returns the first result that is not None."""
        return next(filter(None, await self._engine.collective_rpc(f"draftline_{method}", args=arguments)), None)

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Makes the swaps take turns, also among several API processes."""
        if not self._drafters:
            yield
            return
        descriptor = os.open(self._drafters, os.O_RDONLY)
        try:
            while not _try_lock(descriptor):
                await asyncio.sleep(0.05)
            yield
        finally:
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _promoted(state: State, acceptance_length: float | None) -> State:
    drafter = state.drafter.model_copy(update={"promoted_acceptance_length": acceptance_length})
    return state.model_copy(update={"swaps": [*state.swaps[:-1], drafter]})
