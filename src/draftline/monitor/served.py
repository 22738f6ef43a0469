"""Shows a served model's live acceptance, for `draftline status --url` and `draftline monitor --url`."""

import json
import time
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from draftline.monitor.status import format_duration
from draftline.serving.plugin.protocol import ServerStatus
from draftline.serving.swap import server_status

_SWAPS_SHOWN = 5


def show_server(url: str, as_json: bool) -> None:
    status = server_status(url)
    if as_json:
        print(json.dumps(_as_json(status), separators=(",", ":")))
        return
    lines = [f"{url} serves {status.target}", *(f"  {label:10}{text}" for label, text in _details(status))]
    print("\n".join("".join(letter if letter.isprintable() else " " for letter in line) for line in lines))


def _as_json(status: ServerStatus) -> dict[str, Any]:
    served = status.drafter
    return status.model_dump(mode="json") | {
        "drafter": served and served.source,
        "promoted_acceptance_length": served and served.promoted_acceptance_length,
    }


def _details(status: ServerStatus) -> list[tuple[str, str]]:
    served, live = status.drafter, status.acceptance_length
    absent = "one that can't be swapped" if status.speculative_tokens else "none; `draftline tune` trains the first"
    rows = [("drafter", f"{served.source}, for {_age(served.swapped_at)}" if served else absent)]
    if served or live:
        rows.append(("live", f"acceptance length {live:.2f}" if live else "no traffic yet"))
    if promoted := served and served.promoted_acceptance_length:
        change = f", so it is now at {live / promoted - 1:+.0%}" if live else ""
        rows.append(("promoted", f"with {promoted:.2f}{change}"))
    elif served:
        rows.append(("promoted", "with no figure, so its first 2,000 rounds will give one"))
    for index, earlier in enumerate(reversed(status.swaps[:-1][-_SWAPS_SHOWN:])):
        rows.append(("before" * (index == 0), f"{earlier.source}, from {_age(earlier.swapped_at)} ago"))
    if recording := status.recording:
        counts = "".join(f", {count:,} {outcome}" for outcome, count in recording.requests.items() if count)
        rows.append(("recording", f"to {recording.folder}{counts}"))
    else:
        rows.append(("recording", "off, because DRAFTLINE_RECORD is not set"))
    if not status.drafters_folder:
        rows.append(("swaps", "off, because DRAFTLINE_DRAFTERS is not set"))
    return rows


def _age(moment: float) -> str:
    return format_duration(max(0, time.time() - moment))


class ServedModel:
    """Is what the page and /metrics show of a server. It is asked each time, so the monitor keeps nothing."""

    page, noun = "served.html", "server"

    def __init__(self, url: str) -> None:
        self.subject = url
        server_status(url)  # A wrong address or key is refused at once.

    def state(self) -> dict[str, Any]:
        return _as_json(server_status(self.subject)) | {"url": self.subject, "now": time.time()}

    def metrics(self) -> bytes:
        """Has the names that the plugin gives these figures in vLLM's own /metrics, so one alert suits both."""
        status, registry = server_status(self.subject), CollectorRegistry()
        served = status.drafter
        for name, meaning, value in (
            ("acceptance_length", "The live acceptance length", status.acceptance_length),
            ("promoted_acceptance_length", "That at the promotion", served and served.promoted_acceptance_length),
            ("last_swap_timestamp_seconds", "When the drafter was swapped in", served and served.swapped_at),
        ):
            if value:
                Gauge(f"draftline:{name}", meaning, registry=registry).set(value)
        return generate_latest(registry)
