"""Starts draftline's processes from an interpreter that has already imported torch, transformers and DeepSpeed.

Those imports take about ten seconds in each of a run's three or four processes, which is far longer than a small job
trains. Here they are made once, in multiprocessing's fork server. Each command, server and worker is still a real
process with its own session, signals and environment, and it imports draftline itself anew.
"""

import atexit
import gc
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch

_LIBRARIES = [
    *("torch", "torch._dynamo", "deepspeed", "accelerate", "fastapi", "uvicorn", "httpx", "typer", "pyarrow"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama"),
    *("transformers.models.auto.modeling_auto",),
]
_CHILD_COMMAND = [sys.executable, "-u", "-P", "-m"]
# The libraries read such variables as they are imported, so a fork would not notice a change.
_READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "OMP_", "CUDA_VISIBLE_DEVICES", "XDG_", "HOME")


def _import_settings():
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


_FIRST_SETTINGS = _import_settings()


def can_fork():
    """The libraries are loaded for the CPU, and with the variables that the tests began with."""
    return not torch.cuda.is_available() and _import_settings() == _FIRST_SETTINGS


@cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    with patch.dict(os.environ, DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return context


class Forked(psutil.Process):
    """`python -m draftline ARGUMENTS`, with the methods of `psutil.Popen` that the tests use."""

    def __init__(self, arguments, stdout, stderr):
        command = ["draftline", *map(str, arguments)]
        self._process = _fork_server().Process(target=_run, args=(command, dict(os.environ), stdout, stderr))
        self._process.start()
        super().__init__(self._process.pid)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise psutil.TimeoutExpired(timeout, self.pid)
        return self.poll()


class _ForkingPopen(subprocess.Popen):
    """Starts draftline's own children as Popen does, but runs their module in place of the final `exec`."""

    def __init__(self, args, *rest, **options):
        if isinstance(args, list) and args[:4] == _CHILD_COMMAND and args[4].startswith("draftline"):
            prepare = options["preexec_fn"]
            options["preexec_fn"] = lambda: (prepare(), _become(args[4:], dict(options["env"])))
        super().__init__(args, *rest, **options)


def _run(command, environment, stdout, stderr):
    for stream, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)
    subprocess.Popen = _ForkingPopen
    _become(command, environment)


def _become(command, environment):
    """Forgets what `exec` would forget, apart from the libraries. It then runs the module, and never returns."""
    status = 1
    try:
        gc.freeze()  # The parent's objects must not be finalized here.
        gc.enable()
        atexit._clear()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        sys.stdout, sys.stderr = (open(stream, "w", buffering=1, closefd=False) for stream in (1, 2))  # noqa: SIM115
        os.environ.clear()
        os.environ.update(environment)
        torch.seed()  # Two runs must not agree only because they inherit the same random numbers.
        np.random.seed()
        for name in [name for name in sys.modules if name.partition(".")[0] == "draftline"]:
            del sys.modules[name]
        for folder in filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)):
            if folder not in sys.path:
                sys.path.insert(0, folder)
            if (hook := Path(folder, "sitecustomize.py")).exists():
                runpy.run_path(str(hook))
        sys.argv = command
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(status)
