"""`draftline train` under torchrun or DeepSpeed's launcher, which start it once for each GPU of each node.

Rank 0 is the run's launcher as ever. The others follow: each waits for its brief, and sees one worker to its end.
"""

import os
import socket
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Self

from draftline.errors import BadInput, RunFailed
from draftline.hidden_states.volume import Volume
from draftline.launch.workers import PeerFailed, run_workers
from draftline.runs.heartbeat import gpu_labels, heartbeat
from draftline.system import machine
from draftline.system.machine import local_url
from draftline.train.args import WorkerArgs

_MEETING_SECONDS = 300


class Cluster:
    def __init__(self) -> None:
        from torch import distributed  # takes seconds, which bad input on one node should not wait for

        if interface := machine.interface_towards(os.environ["MASTER_ADDR"]):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # or it takes the host's name, often 127.0.1.1
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self._address = local_url(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])).replace("http", "tcp", 1)
        try:
            meeting = distributed.rendezvous("env://", timeout=timedelta(seconds=_MEETING_SECONDS))
            store, self.rank, self.size = next(meeting)
        except RuntimeError as error:
            raise RunFailed(f"The trainers did not all meet at {self._address}: {error}") from error
        self._store = distributed.PrefixStore(f"draftline-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    @classmethod
    def join(cls) -> Self | None:
        return cls() if is_launched() else None

    def lead(self, args: WorkerArgs) -> WorkerArgs:
        """Sends the others their brief, and returns rank 0's own."""
        handoff, start = args.job.config.handoff, uuid.uuid4().hex
        Volume(handoff.dir, handoff.timeout_seconds).launch_id_file.write_text(start)
        args = args.model_copy(update={"rendezvous": f"{self._address}/{start}", "local_rank": self.local_rank})
        self._store.set("brief", args.model_dump_json())
        return args

    def follow(self) -> None:
        try:
            args = self._await_args().model_copy(update={"rank": self.rank, "local_rank": self.local_rank})
            gpus = () if args.job.config.run.device == "cpu" else machine.visible_gpus()
            self._check_this_node(args, gpus)
            own = gpu_labels(f"worker {self.rank}", gpus[self.local_rank :][:1])
            with heartbeat(args.job.folder.gauges(f"worker-{self.rank}"), own):
                run_workers(args, gpus, self.check_others, lambda text: print(text, file=sys.stderr))
        except (BadInput, RunFailed) as error:
            self.announce(f"On {socket.gethostname()}: {error}")
            raise

    def announce(self, cause: str) -> None:
        """Only the first is kept."""
        with suppress(RuntimeError):  # the store has gone with rank 0
            self._store.compare_set("failure", "", cause)

    def check_others(self, wait_seconds: float = 0) -> None:
        """Raises if any rank has announced a failure, or does within that time."""
        time.sleep(wait_seconds)
        failure = None
        with suppress(RuntimeError):  # then rank 0 has ended, which the worker will notice
            failure = self._store.check(["failure"]) and self._store.get("failure").decode()
        if failure:
            raise PeerFailed(failure)

    def _await_args(self) -> WorkerArgs:
        """With no time limit: rank 0 may prepare data for hours, and its end breaks the connection."""
        try:
            while not self._store.check(["brief"]):
                self.check_others(wait_seconds=0.2)
            return WorkerArgs.model_validate_json(self._store.get("brief"))
        except RuntimeError as error:
            raise RunFailed("Rank 0 has ended. Its output says why.") from error

    def _check_this_node(self, args: WorkerArgs, gpus: tuple[str, ...]) -> None:
        config = args.job.config
        launch_id_file = Volume(config.handoff.dir, config.handoff.timeout_seconds).launch_id_file
        for key, seen in (
            ("run.dir", args.job.folder.is_live),
            ("data.cache_dir", Path(args.corpus).is_dir()),
            ("handoff.dir", launch_id_file.exists() and args.rendezvous.endswith(launch_id_file.read_text())),
        ):
            if not seen:
                raise BadInput(
                    f"{key} ({config.flat()[key]}) is not the folder that rank 0 sees. Put it on a file system that "
                    "all nodes share at one path, and that honours flock."
                )
        if config.run.device == "cuda" and self.local_rank >= len(gpus):
            raise BadInput(f"This node has {len(gpus)} usable GPUs. Start at most one trainer for each.")


def is_launched() -> bool:
    """Whether this process is one of several that torchrun or DeepSpeed's launcher has started."""
    return {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() and world_size() > 1


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
