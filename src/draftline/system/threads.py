"""Runs many requests at the same time.

The standard thread pool is not used, because it delays the exit of the process until every request has been answered.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_TICK_SECONDS = 0.5


def as_completed(
    work: Callable[[Item], Result], items: Iterator[Item], threads: int, tick: Callable[[], None]
) -> Iterator[Result]:
    """Yields each result as soon as it is ready, and calls `tick` twice a second. Re-raises any error of `work`."""
    tasks: queue.SimpleQueue[tuple[Item] | None] = queue.SimpleQueue()
    finished: queue.SimpleQueue[tuple[Result] | Exception] = queue.SimpleQueue()
    abandoned = threading.Event()

    def run_tasks() -> None:
        while (task := tasks.get()) and not abandoned.is_set():
            try:
                finished.put((work(task[0]),))
            except Exception as error:
                finished.put(error)

    started, pending, last_tick = 0, 0, 0.0
    try:
        while True:
            for item in islice(items, 2 * threads - pending):
                tasks.put((item,))
                pending += 1
                if started < threads:
                    threading.Thread(target=run_tasks, daemon=True).start()
                    started += 1
            if not pending:
                return
            try:
                outcome = finished.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                pass
            else:
                if isinstance(outcome, Exception):
                    raise outcome
                pending -= 1
                yield outcome[0]
            if time.monotonic() - last_tick > _TICK_SECONDS:
                last_tick = time.monotonic()
                tick()
    finally:
        abandoned.set()
        for _ in range(started):
            tasks.put(None)


def in_order(
    work: Callable[[Item], Result], items: Iterator[Item], threads: int, tick: Callable[[], None]
) -> Iterator[Result]:
    """Works like `as_completed`, but yields the results in the order of the items."""
    early: dict[int, Result] = {}
    next_index = 0
    for index, result in as_completed(lambda pair: (pair[0], work(pair[1])), enumerate(items), threads, tick):
        early[index] = result
        while next_index in early:
            yield early.pop(next_index)
            next_index += 1
