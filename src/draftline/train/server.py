"""The server as the launcher sees it: one that it starts itself, or one that someone else runs."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from subprocess import TimeoutExpired

from draftline.errors import RunFailed
from draftline.handoff.client import Client
from draftline.handoff.volume import Volume
from draftline.run.children import Child
from draftline.run.job import Job

_GENERATIONS_IN_FLIGHT = 256


class Server:
    def __init__(self, job: Job, gpus: tuple[str, ...] | None) -> None:
        """`gpus` are those to start it on, or None if it is not ours to start."""
        self.job, self._gpus = job, gpus
        self._client = Client(job.server_url, job.config.handoff.timeout_seconds)
        self._child: Child | None = None

    def start(self) -> None:
        """Runs `draftline serve` on the config in the run's folder, unless it is running or not ours."""
        if self._child is None and self._gpus is not None:
            folder = self.job.folder
            env = dict(os.environ) | {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)}
            self._child = Child("The server", ["draftline", "serve", str(folder.config)], env, folder.log("server"))

    def stop(self) -> None:
        if self._child:
            self._child.stop(grace_seconds=20)

    def check_alive(self, wait_seconds: float = 0) -> None:
        if self._child:
            with suppress(TimeoutExpired):
                self._child.process.wait(wait_seconds)
                raise RunFailed(self._child.obituary())

    def wait_until_ready(self, tick: Callable[[], None]) -> None:
        self.start()
        seconds = self.job.config.server.startup_seconds
        deadline = time.monotonic() + seconds
        while not self._client.is_ready():
            self.check_alive()
            tick()
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"No server answered at {self._client.url} in {seconds:g} s. "
                    "Start `draftline serve` with the same config, or raise server.startup_seconds."
                )
            time.sleep(0.2)
        self._client.check_model(self.job.target.name)

    def generate(
        self, prompts: Sequence[list[int]], limits: Sequence[int], on_progress: Callable[[int], None]
    ) -> list[list[int]]:
        handoff = self.job.config.handoff
        volume = Volume(handoff.dir, handoff.timeout_seconds)

        def respond(prompt: list[int], limit: int) -> list[int]:
            tokens, states_path = self._client.generate(prompt, limit)
            if states_path:
                volume.discard(states_path)
            return tokens

        pool = ThreadPoolExecutor(_GENERATIONS_IN_FLIGHT)
        try:
            replies = [pool.submit(respond, prompt, limit) for prompt, limit in zip(prompts, limits, strict=True)]
            pending = set(replies)
            while pending:
                finished, pending = wait(pending, timeout=1)
                for reply in finished:
                    reply.result()
                on_progress(len(replies) - len(pending))
            return [reply.result() for reply in replies]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
