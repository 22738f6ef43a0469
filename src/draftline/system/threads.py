"""Many requests at once, answered in order.

Not with the standard pool of threads, which holds up a process's end until every request in flight is answered.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_TICK_SECONDS = 0.5


def in_order(
    work: Callable[[Item], Result], items: Iterator[Item], threads: int, tick: Callable[[], None]
) -> Iterator[Result]:
    """Far more items are taken on than are being worked at, so that a slow one holds nobody up."""
    tasks: queue.SimpleQueue[tuple[Item, Future[Result]] | None] = queue.SimpleQueue()
    pending: deque[Future[Result]] = deque()

    def serve() -> None:
        while task := tasks.get():
            item, future = task
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(work(item))
            except Exception as error:
                future.set_exception(error)

    for _ in range(threads):
        threading.Thread(target=serve, daemon=True).start()
    ticked = 0.0
    try:
        while True:
            for item in islice(items, 16 * threads - len(pending)):
                pending.append(Future())
                tasks.put((item, pending[-1]))
            if not pending:
                return
            if wait([pending[0]], _TICK_SECONDS).done:
                yield pending.popleft().result()
            if time.monotonic() - ticked > _TICK_SECONDS:
                ticked = time.monotonic()
                tick()
    finally:
        for future in pending:
            future.cancel()
        for _ in range(threads):
            tasks.put(None)
