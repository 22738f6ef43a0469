"""This is the client for vLLM's HTTP protocol, which both engines use."""

import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from pathlib import PurePath
from typing import Any, Protocol

import httpx
import tenacity
from prometheus_client.parser import text_string_to_metric_families

from draftline.drafter.excerpt import Excerpt
from draftline.errors import BadInput, RetryableError, ServerFault
from draftline.system import node
from draftline.target.serving import Sampling

GENERATED_TOKENS = "vllm:generation_tokens_total"  # the name of a Prometheus counter
_BUSY_SECONDS = 60  # A request that is answered with 429 is sent again for this long.
_LONGEST_RETRY_AFTER = 120  # seconds


class UnfinishedReply(RetryableError):
    """The server has answered, but its response ends neither in a stop nor at the limit."""


class StateClient(Protocol):
    """A server's client, or an object that takes its place, such as the offline store."""

    url: str

    def is_ready(self) -> bool: ...

    def request_states(self, input_ids: Sequence[int], excerpt: Excerpt | None = None) -> str: ...

    def generate(self, prompt: Sequence[int], limit: int, sampling: Sampling) -> tuple[list[int], str | None]: ...


def ready_clients(clients: Sequence[StateClient]) -> Sequence[StateClient]:
    """If none is ready, it returns them all, so that a request fails and says why."""
    return [client for client in clients if client.is_ready()] or clients


def as_the_server_asks(pause: Callable[[tenacity.RetryCallState], float]) -> Callable[[tenacity.RetryCallState], float]:
    """Returns a wait for tenacity that lasts at least as long as the last response's Retry-After, within a limit."""

    def wait(state: tenacity.RetryCallState) -> float:
        if not state.outcome or state.outcome.failed:
            return pause(state)
        asked = state.outcome.result().headers.get("Retry-After", "")
        return max(pause(state), min(_LONGEST_RETRY_AFTER, _seconds_in(asked)))

    return wait


def _seconds_in(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    with suppress(ValueError):
        return float(retry_after)
    return mktime_tz(date) - time.time() if (date := parsedate_tz(retry_after)) else 0


class Client:
    """A client of one server. It is safe to share between threads."""

    def __init__(self, url: str, timeout_seconds: float, on_timeout: Callable[[], None] = lambda: None) -> None:
        self.url, self.timeout_seconds, self._on_timeout = url, timeout_seconds, on_timeout
        self._key = node.api_key()
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._thread_local = threading.local()
        self._while_busy = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda response: response.status_code == 429),
            stop=tenacity.stop_after_delay(min(_BUSY_SECONDS, timeout_seconds)),
            wait=as_the_server_asks(tenacity.wait_exponential(multiplier=0.1, max=2)),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )

    @property
    def _http(self) -> httpx.Client:
        """Each thread has its own client, because httpx searches all of a client's connections for every request."""
        if not hasattr(self._thread_local, "http"):
            transport = httpx.HTTPTransport(
                limits=httpx.Limits(max_keepalive_connections=0),  # A server may close one just as it is reused.
                verify=_ssl_context(),
                # A poll of a port that nobody listens on can connect to itself. The server must still get that port.
                socket_options=[(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)],
            )
            self._thread_local.http = httpx.Client(
                base_url=self.url,
                headers=self.headers,
                transport=transport,
                trust_env=False,  # No proxy is used.
            )
        return self._thread_local.http

    def is_ready(self) -> bool:
        try:
            return self._http.get("/health", timeout=5).is_success
        except httpx.TransportError:
            return False

    def check_model(self, name: str, tokens: int = 0) -> int | None:
        """Checks that the server has this model and takes documents of so many tokens, and returns its context length.

        Only the last part of the names is compared, because the server may reach the same folder by another path.
        """
        models = self._call("GET", "/v1/models")["data"]
        # With --served-model-name, only `root` has the model's own name.
        served = dict.fromkeys(filter(None, (model.get(key) for model in models for key in ("id", "root"))))
        if PurePath(name).name not in (PurePath(model).name for model in served):
            raise BadInput(f"The server at {self.url} serves {', '.join(served)}, and target.model is {name}.")
        most = min(filter(None, (model.get("max_model_len") for model in models)), default=None)
        if most and most <= tokens:
            raise BadInput(
                f"The server at {self.url} takes documents of up to {most - 1:,} tokens, and this job needs "
                f"{tokens:,}. Start the server again with data.max_tokens={tokens}."
            )
        return most

    def request_states(self, input_ids: Sequence[int], excerpt: Excerpt | None = None) -> str:
        """Returns the path to which the server is writing this document's hidden states.

        The transformers engine writes only those of the excerpt. vLLM's connector ignores it.
        """
        wanted = {"kv_transfer_params": asdict(excerpt)} if excerpt else {}
        path = _states_path(self._call("POST", "/v1/completions", {"prompt": input_ids, "max_tokens": 1} | wanted))
        if path is None:
            raise ServerFault(f"The server at {self.url} gives no hidden states. Start it with `draftline serve`.")
        return path

    def generate(self, prompt: Sequence[int], limit: int, sampling: Sampling) -> tuple[list[int], str | None]:
        """Returns the generated tokens, and the path of the hidden states if the server has written those too."""
        body = {"prompt": prompt, "max_tokens": limit, "return_token_ids": True} | sampling._asdict()
        reply = self._call("POST", "/v1/completions", body, timeout_factor=6)
        choice = reply["choices"][0]
        if (reason := choice.get("finish_reason")) not in ("stop", "length") or not choice["token_ids"]:
            raise UnfinishedReply(f"The server at {self.url} broke off a response, with the finish reason {reason}.")
        return choice["token_ids"], _states_path(reply)

    def counters(self) -> Counter[str]:
        """Returns vLLM's Prometheus counters by name, each summed over its labels.

        A histogram of seconds gives its sum, in milliseconds, under its own name. A gateway may offer no counters.
        """
        totals: Counter[str] = Counter()
        response = self._send("GET", "/metrics", None, 1)
        for family in text_string_to_metric_families(response.text if response.is_success else ""):
            if family.type == "counter":
                for sample in family.samples:
                    totals[sample.name] += int(sample.value)
            elif family.type == "histogram" and family.name.endswith("_seconds"):
                totals[family.name] += round(1000 * sum(s.value for s in family.samples if s.name.endswith("_sum")))
        return totals

    def generated_tokens(self) -> int | None:
        """Returns how many tokens the server has generated so far, or None if it does not say."""
        with suppress(RetryableError, ValueError):
            lines = self._send("GET", "/metrics", None, 1).text.splitlines()  # Parsing all of them would be slow.
            counts = [float(line.split()[-1]) for line in lines if line.startswith(GENERATED_TOKENS)]
            return int(sum(counts)) if counts else None
        return None

    def without_key(self, text: str) -> str:
        """A server's error may quote the request's headers."""
        return text.replace(self._key, "...") if self._key else text

    def timed_out(self, seconds: float) -> RetryableError:
        return RetryableError(
            f"The server at {self.url} gave no answer in {seconds:g} s. "
            "If it is only slow, raise handoff.timeout_seconds."
        )

    def _call(self, method: str, path: str, body: Any = None, timeout_factor: int = 1) -> Any:
        response = self._while_busy(self._send, method, path, body, timeout_factor)
        if response.status_code in (401, 403):
            raise BadInput(f"The server at {self.url} refuses this client. Export its key as VLLM_API_KEY.")
        try:
            return response.raise_for_status().json()
        except (httpx.HTTPStatusError, ValueError):
            reply_text = self.without_key(response.text)
            is_refusal = response.is_client_error and response.status_code not in (408, 429)
            error_class = ServerFault if is_refusal else RetryableError
            raise error_class(f"The server at {self.url} answered {response.status_code}: {reply_text[:500]}") from None

    def _send(self, method: str, path: str, body: Any, timeout_factor: int) -> httpx.Response:
        seconds = timeout_factor * self.timeout_seconds
        try:
            return self._http.request(method, path, json=body, timeout=seconds)
        except httpx.TimeoutException as error:
            self._on_timeout()
            raise self.timed_out(seconds) from error
        except httpx.TransportError as error:
            raise RetryableError(f"Lost the server at {self.url}: {str(error).rstrip('.')}.") from error


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context(trust_env=False)


def _states_path(reply: Any) -> str | None:
    return (reply.get("kv_transfer_params") or {}).get("hidden_states_path")
