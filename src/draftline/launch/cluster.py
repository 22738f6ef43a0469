"""Runs `draftline train` under torchrun or DeepSpeed's launcher, which start it once for each GPU of each node.

Rank 0 is the run's launcher, as it is on one node. Each other rank waits for its `WorkerArgs`, and then runs one worker
until it ends.
"""

import json
import os
import socket
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Self

from draftline.errors import BadInput, DraftlineError, RunFailed
from draftline.hidden_states.volume import Volume
from draftline.launch.workers import run_workers
from draftline.runs.folder import RunFolder
from draftline.runs.heartbeat import gpu_labels, heartbeat
from draftline.system import machine
from draftline.train.args import WorkerArgs

_RENDEZVOUS_SECONDS = 300


class Cluster:
    def __init__(self) -> None:
        # The import takes seconds, and an input error on one node should not wait for it.
        from torch import distributed

        if interface := machine.interface_towards(os.environ["MASTER_ADDR"]):
            # Otherwise Gloo uses the address of the host's name, which is often 127.0.1.1.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self.local_rank = int(os.environ["LOCAL_RANK"])
        url = machine.local_url(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self._address = url.replace("http", "tcp", 1)
        try:
            rendezvous = distributed.rendezvous("env://", timeout=timedelta(seconds=_RENDEZVOUS_SECONDS))
            store, self.rank, self.size = next(rendezvous)
        except RuntimeError as error:
            raise RunFailed(f"The trainers did not all connect to {self._address}: {error}") from error
        self._store = distributed.PrefixStore(f"draftline-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    @classmethod
    def join(cls) -> Self | None:
        return cls() if is_launched() else None

    def lead(self, args: WorkerArgs) -> WorkerArgs:
        """Sends the workers' arguments to the other ranks, and returns the arguments for rank 0."""
        handoff, launch_id = args.job.handoff, uuid.uuid4().hex
        Volume(handoff.dir, handoff.timeout_seconds).launch_id_file.write_text(launch_id)
        args = args.model_copy(update={"rendezvous": f"{self._address}/{launch_id}", "local_rank": self.local_rank})
        self._store.set("worker-args", args.model_dump_json())
        return args

    def follow(self) -> None:
        try:
            args = self._await_args().model_copy(update={"rank": self.rank, "local_rank": self.local_rank})
            if not RunFolder(args.run_dir).is_live:
                raise _not_shared("run.dir", args.run_dir)
            gpus = () if args.job.run.device == "cpu" else machine.visible_gpus()
            self._check_this_node(args, gpus)
            labels = gpu_labels(f"worker {self.rank}", gpus[self.local_rank :][:1])
            with heartbeat(args.job.folder.gauges(f"worker-{self.rank}"), labels):
                run_workers(args, gpus, lambda: None, lambda text: print(text, file=sys.stderr), self.failure)
        except DraftlineError as error:
            self.announce(error.passed_on(f"On {socket.gethostname()}:"))
            raise

    def announce(self, error: DraftlineError) -> None:
        """Tells the other ranks about a failure. Only the first failure is kept."""
        with suppress(RuntimeError):  # The store no longer exists if rank 0 has ended.
            self._store.compare_set("failure", "", json.dumps(error.as_json()))

    def failure(self, wait_seconds: float = 0) -> DraftlineError | None:
        """Returns the failure that any rank has announced, or announces within `wait_seconds`."""
        time.sleep(wait_seconds)
        try:
            announced = self._store.check(["failure"]) and self._store.get("failure")
        except RuntimeError:  # Rank 0 has ended, and the worker will notice that itself.
            return None
        return DraftlineError.from_json(json.loads(announced)).passed_on() if announced else None

    def _await_args(self) -> WorkerArgs:
        """Waits with no time limit. Rank 0 may prepare data for hours, and the connection breaks if it ends."""
        try:
            while not self._store.check(["worker-args"]):
                if error := self.failure(wait_seconds=0.2):
                    raise error
            return WorkerArgs.model_validate_json(self._store.get("worker-args"))
        except RuntimeError as error:
            raise RunFailed("Rank 0 has ended. Its output says why.") from error

    def _check_this_node(self, args: WorkerArgs, gpus: tuple[str, ...]) -> None:
        job = args.job
        launch_id_file = Volume(job.handoff.dir, job.handoff.timeout_seconds).launch_id_file
        if not args.corpus.is_dir():
            raise _not_shared("data.cache_dir", job.data.cache_dir)
        if not (launch_id_file.exists() and args.rendezvous.endswith(launch_id_file.read_text())):
            raise _not_shared("handoff.dir", job.handoff.dir)
        if job.run.device == "cuda" and self.local_rank >= len(gpus):
            raise BadInput(f"This node has {len(gpus)} usable GPUs. Start at most one trainer for each.")


def _not_shared(key: str, folder: Path) -> BadInput:
    return BadInput(
        f"{key} ({folder}) is not the folder that rank 0 sees. Put it on a file system that all nodes share at one "
        "path, and that supports flock."
    )


def is_launched() -> bool:
    """Returns whether this process is one of several that torchrun or DeepSpeed's launcher has started."""
    return {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() and world_size() > 1


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
