"""When the services take turns, this provides the states on worker 0. The launcher has already fetched them."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from draftline.hidden_states.pool import Pool, Served
from draftline.train.args import Turn
from draftline.train.loader import BatchLoader
from draftline.train.provider import StateProvider


class _StoppedServers(Pool):
    def __init__(self, served: Served) -> None:
        super().__init__([])
        self._served = served

    def served(self) -> Served:
        return self._served


class TurnProvider(StateProvider):
    """Asks no server and deletes no file. After the turn's last step, it stops the workers, with a checkpoint."""

    def __init__(self, turn: Turn, stop_requested: Event) -> None:
        self._turn, self._stop_requested = turn, stop_requested
        self.pool = _StoppedServers(turn.served)

    @contextmanager
    def fetching(self, loader: BatchLoader, done: int) -> Iterator[None]:
        yield

    def release(self, step: int) -> None:
        if step == self._turn.last_step:
            self._stop_requested.set()

    def counts(self) -> dict[str, int]:
        return {}
