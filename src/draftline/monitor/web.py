"""`draftline monitor` serves a read-only page about one run, or about a served model.

It serves only a fixed list of its own files, and never looks up a file by the path of a request.
"""

import json
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol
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
from draftline.monitor.ranking import RankedRun, Ranking, Score
from draftline.monitor.snapshot import Snapshot
from draftline.runs.checkpoints import scored_alike, step_of
from draftline.runs.folder import RunFolder, short_names
from draftline.system import machine
from draftline.system.logs import tail, telling_line

_PAGE = Path(__file__).with_name("page")
_FILES = {
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/served.js": ("served.js", "text/javascript"),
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


class View(Protocol):
    """What the monitor shows: a run, or a served model."""

    page: str  # the name of its HTML file
    noun: str
    subject: str  # its folder or its URL

    def state(self) -> dict[str, Any]: ...

    def metrics(self) -> bytes: ...


def monitor(folder: RunFolder, host: str, port: int, others: Sequence[RunFolder] = ()) -> None:
    """The curves of `others` are drawn with the run's own."""
    serve_page(Monitor(folder, others), host, port)


def serve_page(view: View, host: str, port: int) -> None:
    """Serves until the process is interrupted."""
    app = _app(view, is_private=machine.is_loopback(host))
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
            f"Showing {view.subject} at {machine.local_url(host, listener.getsockname()[1])}, "
            "with Prometheus' metrics at /metrics. Ctrl-C stops only the monitor.",
            flush=True,
        )
        uvicorn.Server(config).run([listener])


class Monitor:
    page, noun = "index.html", "run"

    def __init__(self, folder: RunFolder, others: Sequence[RunFolder] = ()) -> None:
        self.folder, self.subject = folder, str(folder.path)
        self._histories = {run: History(run.metrics) for run in (folder, *others)}
        self._names = dict(zip(self._histories, short_names([*self._histories]), strict=True))
        self._history_lock = threading.Lock()

    def metrics(self) -> bytes:
        return exposition(Snapshot.of(self.folder))

    def state(self) -> dict[str, Any]:
        """Returns all the data that the page shows."""
        folder, snapshot = self.folder, Snapshot.of(self.folder)
        with self._history_lock:
            curves = [history.curves(run.status.read().started) for run, history in self._histories.items()]
            runs = [
                RankedRun(self._names[run], Score.best_in(run, history.validations), run.latest_checkpoint())
                for run, history in self._histories.items()
            ]
        own, *others = (_drawn(run, lines, beside=runs[0]) for run, lines in zip(runs, curves, strict=True))
        about: dict[str, Any] = {"target": None, "init": None, "device": None}
        with suppress(BadInput):
            settings = folder.read_settings()
            about |= {"target": settings.target.model, "init": settings.drafter.init, "device": settings.run.device}
        error, saved = snapshot.status.exception, folder.checkpoints()
        return {
            **snapshot.as_json(),
            **about,
            **own,
            "others": others,
            "ranking": Ranking(runs).conclusion if others else None,
            "failure": error and _failure(error),
            "last_checkpoint": step_of(saved[-1]) if saved else None,
            "logs": {name: "\n".join(tail(folder.log(name), 2**14)[-100:]) for name in ("run", "server")},
        }


def _drawn(run: RankedRun, curves: dict[str, Any], beside: RankedRun) -> dict[str, Any]:
    """A run that has no checkpoint yet is not known to have other held-out data."""
    same_held_out = scored_alike([one.checkpoint for one in (run, beside) if one.checkpoint])
    return {"name": run.name, "curves": curves, "best": run.best and asdict(run.best), "same_held_out": same_held_out}


def _failure(error: DraftlineError) -> dict[str, Any]:
    """An error that has details and no remedy quotes a log. The page then adds its most telling line to the cause."""
    if error.remedy or not error.details.strip():
        return error.as_json()
    return error.as_json() | {"cause": f"{error.cause} Its log says: {telling_line(error.details)[:500]}"}


def _app(view: View, is_private: bool) -> Starlette:
    files = {"/": (view.page, "text/html"), **_FILES}

    def file(request: Request) -> Response:
        name, kind = files[request.scope["path"]]
        return FileResponse(_PAGE / name, media_type=kind)

    def state(_: Request) -> Response:
        # JSONResponse would fail on a folder's name that is not UTF-8.
        return Response(json.dumps(view.state()), media_type="application/json")

    def metrics(_: Request) -> Response:
        return Response(view.metrics(), media_type=CONTENT_TYPE_LATEST)

    def not_found(*_: object) -> Response:
        return PlainTextResponse("There is only /, /state.json and /metrics.", 404)

    async def guard(request: Request, respond: RequestResponseEndpoint) -> Response:
        try:
            if is_private and not _is_for_loopback(request):
                return PlainTextResponse("Open this page as localhost or 127.0.0.1.", 403)
            return await respond(request)
        except (DraftlineError, OSError, ValueError) as error:
            return PlainTextResponse(f"The monitor can't read the {view.noun}. {error}", 503)

    routes = [Route("/state.json", state), Route("/metrics", metrics), *(Route(path, file) for path in files)]
    return Starlette(
        routes=routes, middleware=[Middleware(BaseHTTPMiddleware, guard)], exception_handlers={404: not_found}
    )


def _is_for_loopback(request: Request) -> bool:
    """Returns whether the request's Host header names a loopback address.

    Without this check, any website could read the logs by pointing its own domain name at this address.
    """
    return machine.is_loopback(urlsplit(f"//{request.headers.get('Host', 'localhost')}").hostname or "")
