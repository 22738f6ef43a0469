"""`draftline monitor` serves a read-only page about one run.

It serves only a fixed list of its own files, and never looks up a file by the path of a request.
"""

import json
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST

from draftline.config import load_config
from draftline.errors import BadInput
from draftline.monitor.history import History
from draftline.monitor.prometheus import exposition
from draftline.monitor.snapshot import Snapshot
from draftline.runs.checkpoints import scored_alike, step_of
from draftline.runs.folder import RunFolder, short_names
from draftline.system import machine
from draftline.system.known_failures import split_explanation
from draftline.system.logs import tail
from draftline.system.machine import local_url

_PAGE = Path(__file__).with_name("page")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def monitor(folder: RunFolder, host: str, port: int, others: Sequence[RunFolder] = ()) -> None:
    """Serves the page until the process is interrupted. The curves of `others` are drawn with the run's own."""
    try:
        server = Monitor(folder, host, port, others)
    except OSError as error:
        raise BadInput(f"Can't listen on {host}:{port}: {error.strerror}. Choose another --port.") from error
    with server:
        print(
            f"Showing {folder.path} at {server.url}, with Prometheus' metrics at /metrics. "
            "Ctrl-C stops the monitor, and the run goes on.",
            flush=True,
        )
        server.serve_forever()


class Monitor(ThreadingHTTPServer):
    def __init__(self, folder: RunFolder, host: str, port: int, others: Sequence[RunFolder] = ()) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Request)
        self.folder, self.url, self.is_private = folder, local_url(host, self.server_port), machine.is_loopback(host)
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
            config = load_config(folder.config)
            about |= {"target": config.target.model, "init": config.drafter.init, "device": config.run.device}
        error, saved = snapshot.status.error, folder.checkpoints()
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


def _failure(error: str) -> dict[str, str | None]:
    """Splits an error for the page. If its first line only introduces a log, the cause is taken from that log."""
    cause, remedy, details = split_explanation(error)
    if (introduction := re.fullmatch(r"(.*?) ?(From /.*:)", cause)) and (lines := details.strip().splitlines()):
        telling = next((line for line in lines if re.search(r"\w(Error|Exception)\b", line)), lines[-1])
        cause, details = f"{introduction[1]} Its log says: {telling.strip()[:500]}", f"{introduction[2]}\n{details}"
    return {"cause": cause, "remedy": remedy, "details": details}


class _Request(BaseHTTPRequestHandler):
    server: Monitor
    timeout = 30

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        try:
            if self.server.is_private and not self._is_for_loopback():
                self._respond(HTTPStatus.FORBIDDEN, "text/plain", b"Open this page as localhost or 127.0.0.1.")
            elif path in _FILES:
                self._respond(HTTPStatus.OK, _FILES[path][1], (_PAGE / _FILES[path][0]).read_bytes())
            elif path == "/state.json":
                self._respond(HTTPStatus.OK, "application/json", json.dumps(self.server.state()).encode())
            elif path == "/metrics":
                self._respond(HTTPStatus.OK, CONTENT_TYPE_LATEST, exposition(Snapshot.of(self.server.folder)))
            else:
                self._respond(HTTPStatus.NOT_FOUND, "text/plain", b"There is only /, /state.json and /metrics.")
        except (BadInput, OSError, ValueError) as error:
            self._respond(HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", f"Can't read the run: {error}".encode())

    def log_message(self, *_: Any) -> None:
        """Logs nothing, because an open page sends a request every two seconds."""

    def _is_for_loopback(self) -> bool:
        """Returns whether the request's Host header names a loopback address.

        Without this check, any website could read the logs by pointing its own domain name at this address.
        """
        return machine.is_loopback(urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or "")

    def _respond(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        with suppress(ConnectionError):
            self.send_response(status)
            content = {
                "Content-Type": kind if "charset" in kind else f"{kind}; charset=utf-8",
                "Content-Length": str(len(body)),
            }
            for name, value in (_HEADERS | content).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
