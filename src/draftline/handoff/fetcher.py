"""Asks the server ahead for what the schedule needs, as far as the quota allows."""

import heapq
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from draftline.handoff.client import Client
from draftline.handoff.volume import Volume


@dataclass(frozen=True)
class Order:
    key: str
    input_ids: list[int]
    size: int  # bytes on the volume
    last_step: int  # deleted once this step is done


class Fetcher:
    """One for the whole run. Bytes are reserved before a request is sent, and strictly in the order of
    the schedule, so a later document never takes the room of an earlier one and nothing can deadlock."""

    def __init__(self, client: Client, volume: Volume, orders: Iterable[Order], quota: int, requests: int) -> None:
        self._client, self._volume, self._orders = client, volume, iter(orders)
        self._free = quota
        self._held: list[tuple[int, str, int]] = []  # a heap of (last step, key, size)
        self._closed = False
        self._turn = threading.Lock()  # held by the thread whose order is next
        self._room = threading.Condition()  # guards _free, _held and _closed
        for _ in range(requests):
            threading.Thread(target=self._work, name="fetcher", daemon=True).start()

    def release(self, step: int) -> None:
        """Call once every worker has read what this step needs."""
        with self._room:
            while self._held and self._held[0][0] <= step:
                _, key, size = heapq.heappop(self._held)
                self._volume.delete(key)
                self._free += size
            self._room.notify_all()

    def close(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify_all()

    def _work(self) -> None:
        try:
            while order := self._reserve_next():
                self._volume.claim(self._client.request_states(order.input_ids), order.key)
        except Exception as error:
            with self._room:
                if not self._closed:
                    self.close()
                    self._volume.announce_failure(str(error))

    def _reserve_next(self) -> Order | None:
        with self._turn, self._room:
            order = next(self._orders, None)
            while order and order.size > self._free and not self._closed:
                self._room.wait()
            if order is None or self._closed:
                return None
            self._free -= order.size
            heapq.heappush(self._held, (order.last_step, order.key, order.size))
            return order
