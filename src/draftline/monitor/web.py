"""`draftline monitor` serves a read-only page about one run.

It serves only a fixed list of its own files, and never looks up a file by the path of a request.
"""

import json
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from draftline.errors import BadInput, DraftlineError
from draftline.monitor.history import History
from draftline.monitor.prometheus import exposition
from draftline.monitor.snapshot import Snapshot
from draftline.runs.checkpoints import scored_alike, step_of
from draftline.runs.folder import RunFolder, short_names
from draftline.system import machine
from draftline.system.logs import tail

_PAGE = Path(__file__).with_name("page")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/uplot.js": ("vendor/uplot-1.6.32/uPlot.iife.min.js", "text/javascript"),
    "/uplot.css": ("vendor/uplot-1.6.32/uPlot.min.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def monitor(folder: RunFolder, host: str, port: int, others: Sequence[RunFolder] = ()) -> None:
    """Serves the page until the process is interrupted. The curves of `others` are drawn with the run's own."""
    app = _app(Monitor(folder, others), is_private=machine.is_loopback(host))
    config = uvicorn.Config(app, headers=list(_HEADERS.items()), log_level="error", timeout_graceful_shutdown=1)
    # uvicorn would only log that a port is in use, and would not say which port it was given for 0.
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
            listener.listen()
        except OSError as error:
            raise BadInput(f"Can't listen on {host}:{port}: {error.strerror}. Choose another --port.") from error
        print(
            f"Showing {folder.path} at {machine.local_url(host, listener.getsockname()[1])}, "
            "with Prometheus' metrics at /metrics. Ctrl-C stops the monitor, and the run goes on.",
            flush=True,
        )
        uvicorn.Server(config).run([listener])


class Monitor:
    def __init__(self, folder: RunFolder, others: Sequence[RunFolder] = ()) -> None:
        self.folder = folder
        self._history, self._history_lock = History(folder.metrics), threading.Lock()
        self._others = {other: History(other.metrics) for other in others if other != folder}

    def state(self) -> dict[str, Any]:
        """Returns all the data that the page shows."""
        folder, snapshot = self.folder, Snapshot.of(self.folder)
        with self._history_lock:
            curves = self._history.curves(snapshot.status.started)
            others = [
                {"curves": history.curves(other.status.read().started), "same_held_out": _same_held_out(folder, other)}
                for other, history in self._others.items()
            ]
        name, *other_names = short_names([folder, *self._others])
        about: dict[str, Any] = {"name": name, "target": None, "init": None, "device": None}
        with suppress(BadInput):
            settings = folder.read_settings()
            about |= {"target": settings.target.model, "init": settings.drafter.init, "device": settings.run.device}
        error, saved = snapshot.status.exception, folder.checkpoints()
        return (
            snapshot.as_json()
            | about
            | {
                "curves": curves,
                "others": [{"name": name} | other for name, other in zip(other_names, others, strict=True)],
                "failure": error and _failure(error),
                "last_checkpoint": step_of(saved[-1]) if saved else None,
                "logs": {name: "\n".join(tail(folder.log(name), 2**14)[-100:]) for name in ("run", "server")},
            }
        )


def _same_held_out(*folders: RunFolder) -> bool:
    """A run that has no checkpoint yet is not known to differ."""
    return scored_alike([checkpoint for folder in folders if (checkpoint := folder.latest_checkpoint())])


def _failure(error: DraftlineError) -> dict[str, Any]:
    """An error that has details and no remedy quotes a log. The page then adds its most telling line to the cause."""
    if error.remedy or not (lines := error.details.strip().splitlines()):
        return error.as_json()
    telling = next((line for line in lines if re.search(r"\w(Error|Exception)\b", line)), lines[-1])
    return error.as_json() | {"cause": f"{error.cause} Its log says: {telling.strip()[:500]}"}


def _app(run: Monitor, is_private: bool) -> Starlette:
    def file(request: Request) -> Response:
        name, kind = _FILES[request.scope["path"]]
        return FileResponse(_PAGE / name, media_type=kind)

    def state(_: Request) -> Response:
        # JSONResponse would fail on a folder's name that is not UTF-8.
        return Response(json.dumps(run.state()), media_type="application/json")

    def metrics(_: Request) -> Response:
        return Response(exposition(Snapshot.of(run.folder)), media_type=CONTENT_TYPE_LATEST)

    def not_found(*_: object) -> Response:
        return PlainTextResponse("There is only /, /state.json and /metrics.", 404)

    async def guard(request: Request, respond: RequestResponseEndpoint) -> Response:
        try:
            if is_private and not _is_for_loopback(request):
                return PlainTextResponse("Open this page as localhost or 127.0.0.1.", 403)
            return await respond(request)
        except (BadInput, OSError, ValueError) as error:
            return PlainTextResponse(f"Can't read the run: {error}", 503)

    routes = [Route("/state.json", state), Route("/metrics", metrics), *(Route(path, file) for path in _FILES)]
    return Starlette(
        routes=routes, middleware=[Middleware(BaseHTTPMiddleware, guard)], exception_handlers={404: not_found}
    )


def _is_for_loopback(request: Request) -> bool:
    """Returns whether the request's Host header names a loopback address.

    Without this check, any website could read the logs by pointing its own domain name at this address.
    """
    return machine.is_loopback(urlsplit(f"//{request.headers.get('Host', 'localhost')}").hostname or "")
