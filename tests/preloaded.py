"""Starts draftline's processes from an interpreter that has already imported torch, transformers and DeepSpeed.

Those imports take about ten seconds in each of a run's three or four processes, which is far longer than a small job
trains. Here they are made once, in multiprocessing's fork server. Each command, server and worker is still a real
process with its own session, signals and environment, and it imports draftline itself anew.
"""

import atexit
import ctypes
import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch

_LIBRARIES = [
    *("torch", "deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer", "accelerate"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.auto.modeling_auto"),
    "transformers.models.llama.modeling_llama",  # Not the hybrid's, which chooses its kernels as it is imported.
    *("fastapi", "uvicorn", "httpx", "httpcore", "typer", "pandas", "pyarrow", "prometheus_client", "yaml"),
]
# vLLM's CPU build then keeps its worker inside its engine's process, and so imports itself one time less.
SMALL_VLLM = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_CHILD_COMMAND = [sys.executable, "-u", "-P", "-m"]
# vLLM runs this once for each model class that is not yet in its cache.
_VLLM_INSPECTION = [sys.executable, "-m", "vllm.model_executor.models.registry"]
# The libraries read such variables as they are imported, so a fork would not notice a change.
_READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "OMP_", "CUDA_VISIBLE_DEVICES", "XDG_", "HOME")


def _import_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_IMPORT)}


_FIRST_SETTINGS = _import_settings(os.environ)
_FIRST_PATH = os.environ.get("PYTHONPATH", "")  # One test's sitecustomize.py must not stay in the fork server.


def can_fork(environment):
    """The libraries are loaded for the CPU, and with the variables that the tests began with."""
    return not torch.cuda.is_available() and _import_settings(environment) == _FIRST_SETTINGS


@cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    with patch.dict(os.environ, DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", PYTHONPATH=_FIRST_PATH):
        multiprocessing.forkserver.ensure_running()
    return context


class Forked(psutil.Process):
    """`python -m COMMAND`, with the methods of `psutil.Popen` that the tests use.

    Its output goes to two open files. With `host`, it enters the namespaces of that process, as `nsenter` does.
    """

    def __init__(self, command, environment, stdout, stderr, host=None):
        with Connection(os.dup(stdout.fileno())) as out, Connection(os.dup(stderr.fileno())) as err:
            self._process = _fork_server().Process(target=_run, args=(command, dict(environment), out, err, host))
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
    """Starts draftline's children as Popen does, but runs their module in place of the final `exec`."""

    def __init__(self, args, *rest, **options):
        is_child = isinstance(args, list) and args[:4] == _CHILD_COMMAND
        if is_child and (args[4].startswith("draftline") or SMALL_VLLM.items() <= options["env"].items()):
            prepare = options["preexec_fn"]
            options["preexec_fn"] = lambda: (prepare(), _become(args[4:], dict(options["env"])))
        elif args == _VLLM_INSPECTION:
            options["preexec_fn"] = lambda: _become(args[2:], dict(os.environ))
        super().__init__(args, *rest, **options)


def _run(command, environment, stdout, stderr, host):
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    for kind in ("net", "uts", "mnt") if host else ():
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{host}/ns/{kind}", os.O_RDONLY), 0) == 0
    subprocess.Popen = _ForkingPopen
    _become(command, environment)


def _become(command, environment):
    """Forgets what `exec` would forget, apart from the libraries. It then runs the module, and never returns."""
    status = 1
    try:
        gc.freeze()  # The parent's objects must not be finalized here.
        gc.enable()
        atexit._clear()
        atexit.register(multiprocessing.util._exit_function)
        multiprocessing.set_start_method(None, force=True)
        multiprocessing.resource_tracker._resource_tracker.__init__()  # Its pipe is closed below.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Popen has reset these, and a new interpreter ignores them.
            signal.signal(number, signal.SIG_IGN)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        sys.stdout, sys.stderr = (open(stream, "w", buffering=1, closefd=False) for stream in (1, 2))  # noqa: SIM115
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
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
