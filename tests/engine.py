"""Gives a test a real Docker engine: the machine's own, or a private one that needs no registry."""

import os
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

from commands import background

BASE = "draftline-test-base"
KEPT_DATA = os.environ.get("TEST_DOCKER_DATA")  # A private engine keeps its images in this folder for the next run.


def succeeds(*command, env=None):
    return bool(shutil.which(command[0])) and not subprocess.run(command, env=env, capture_output=True).returncode


def must(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not done.returncode, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@contextmanager
def docker_engine(folder, build):
    """Yields the environment in which to call Docker, after `build(environment)` has run with a network."""
    if not succeeds("docker", "compose", "version"):
        pytest.skip("needs Docker with its compose plugin")
    if succeeds("docker", "info"):
        build(dict(os.environ))
        yield dict(os.environ)
        return
    if os.geteuid() or not all(map(shutil.which, ("dockerd", "debootstrap", "ip", "unshare"))):
        pytest.skip("no Docker engine runs, and starting one needs root, dockerd, debootstrap and iproute2")

    # Use the client that came with the engine, as a newer one may need a buildx that is not here.
    (folder / "bin").mkdir(exist_ok=True)
    if not (folder / "bin/docker").exists():
        (folder / "bin/docker").symlink_to(shutil.which("docker", path="/usr/bin") or shutil.which("docker"))
    env = os.environ | {"DOCKER_HOST": f"unix://{folder}/docker.sock", "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    env |= {"BASE": BASE, "BUILD_FLAGS": "--network host"}
    with _daemon(folder, env, []):
        if not succeeds("docker", "image", "inspect", BASE, env=env):
            _import_base(folder / "base", env)
        build(env)
    # Compose makes a bridge, so from here on the engine has a network namespace of its own.
    with _daemon(folder, env, ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]):
        yield env


@contextmanager
def _daemon(folder, env, prefix):
    flags = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]
    flags += [f"--data-root={KEPT_DATA or folder / 'root'}", f"--exec-root={folder}/exec", f"--pidfile={folder}/pid"]
    log = folder / "dockerd.log"
    with background([*prefix, "dockerd", f"--host={env['DOCKER_HOST']}", *flags], log) as daemon:
        deadline = time.monotonic() + 60
        while not succeeds("docker", "info", env=env):
            if daemon.poll() is not None or time.monotonic() > deadline:
                pytest.skip(f"no Docker engine can start here: {log.read_text()[-300:]}")
            time.sleep(0.3)
        yield
    succeeds("umount", f"{folder}/exec/netns/default")  # dockerd leaves this mounted, and pytest could not delete it.


def _import_base(root, env):
    """Makes a Debian image with this machine's certificates, and the build of torch that the tests run on.

    Its pip compiles no bytecode, as the tests import few of the lock's files. Python compiles those into a folder
    that outlives the container. The relative path suits the containers that mount the project's .draftline.
    """
    must("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", root)
    must(sys.executable, "-m", "pip", "download", "--no-deps", f"--dest={root}/wheels", f"torch=={version('torch')}")
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/ssl/host.pem")
    (root / "etc/pip.conf").write_text("[global]\ncert = /etc/ssl/host.pem\nfind-links = /wheels\ncompile = false\n")
    bytecode = "--change=ENV PYTHONPYCACHEPREFIX=.draftline/bytecode"
    with subprocess.Popen(["tar", "-C", root, "-c", "--exclude=*.deb", "."], stdout=subprocess.PIPE) as tar:
        must("docker", "import", bytecode, "-", BASE, stdin=tar.stdout, env=env)
    shutil.rmtree(root)


def copy_project(destination):
    """Copies what a fresh clone holds, with any changes that are not yet committed."""
    left_out = shutil.ignore_patterns(".git", ".venv", ".env", ".draftline", ".*_cache", ".hypothesis", "__pycache__")
    root = Path(__file__).parents[1]
    return shutil.copytree(
        root,
        destination,
        ignore=lambda at, names: (
            left_out(at, names) | ({"data", "runs", "build", "dist"} if Path(at) == root else set())
        ),
    )
