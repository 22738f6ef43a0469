"""`draftline serve` as a child, on the resolved config in a run's folder."""

from collections.abc import Mapping
from functools import partial

from draftline.config import load_config
from draftline.handoff.client import Client
from draftline.run.children import Child, Service
from draftline.run.folder import RunFolder
from draftline.run.job import DEFAULT_PORT, local_url


def start_server(folder: RunFolder, environment: Mapping[str, str], *overrides: str) -> Service:
    server = load_config(folder.config).server
    command = ["draftline", "serve", str(folder.config), *overrides]
    start = partial(Child, "The server", command, environment, folder.log("server"))
    client = Client(local_url(server.host, server.port or DEFAULT_PORT), 5)
    restarts = server.restarts if server.replicas == 1 else 0  # replicas are restarted one by one, within it
    return Service(start, client.is_ready, restarts, folder.report_fault)
