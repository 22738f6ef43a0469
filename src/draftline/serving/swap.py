"""Turns the plugin on, asks a server that has it for its status, and has that server swap its drafter."""

import os
import shutil
import sys
from importlib.metadata import entry_points
from pathlib import Path

import httpx
from pydantic import ValidationError

from draftline.config.schema import plain_url
from draftline.errors import BadInput, RetryableError, ServerFault
from draftline.runs.drafters import drafter_in, manifest_of
from draftline.runs.folder import RunFolder
from draftline.serving.plugin import NAME
from draftline.serving.plugin.protocol import (
    COPY_NAME,
    STATUS_ROUTE,
    SWAP_ROUTE,
    ServerStatus,
    Settings,
    SwapRequest,
    copy_name,
    drafter_files,
)
from draftline.system import node
from draftline.system.printable import printable
from draftline.system.storage import atomic, make_folder, remove_drafts
from draftline.target import files

_COPIES_KEPT = 5
_STATUS_SECONDS, _SWAP_SECONDS = 30, 600  # The server reads the whole drafter before it answers.


def plugin_environment(drafters: Path, record: Path | None) -> dict[str, str]:
    """Returns the variables that turn the plugin on in `vllm serve`, after checking those that the user has set.

    An exported folder of drafters wins over `drafters`, because the server's last drafter is noted there.
    """
    try:
        exported = Settings.model_validate({name: value for name, value in os.environ.items() if value})
    except ValidationError as error:
        raise BadInput("; ".join(f"{one['loc'][0]}: {one['msg']}" for one in error.errors()) + ".") from None
    drafters, record = node.place(exported.drafters or drafters), record or exported.record
    variables = {"VLLM_PLUGINS": ",".join(sorted({NAME, *_plugins_in_use()}))}
    try:
        make_folder(drafters, "run.dir")
        variables["DRAFTLINE_DRAFTERS"] = str(drafters)
    except BadInput as error:  # Another user's run can still be served.
        print(f"WARNING: This server's drafter can't be swapped. {error}", file=sys.stderr)
    if record:
        make_folder(record, "--record", private=True)
        variables["DRAFTLINE_RECORD"] = str(record)
    return variables


def _plugins_in_use() -> list[str]:
    """With VLLM_PLUGINS unset, vLLM loads all but the endpoint plugins. Once it is set, it loads only those named."""
    if (named := os.environ.get("VLLM_PLUGINS")) is not None:
        return list(filter(None, named.split(",")))
    groups = {group for group in entry_points().groups if group.startswith("vllm.")} - {"vllm.endpoint_plugins"}
    return [plugin.name for group in groups for plugin in entry_points(group=group)]


def server_status(url: str) -> ServerStatus:
    return _call(url, STATUS_ROUTE)


def swap(drafter: str | Path, url: str, *, promoted_acceptance_length: float | None = None) -> ServerStatus:
    """Does what `draftline swap` does, and returns the server's status after it.

    The drafter is copied into the server's folder of drafters, unless it is the name of a folder that is there already.
    """
    if promoted_acceptance_length is not None and not 1 <= promoted_acceptance_length < float("inf"):
        raise BadInput(f"An acceptance length is at least 1; got {promoted_acceptance_length}.")
    before, given = server_status(url), str(drafter)
    if not before.drafter:
        raise BadInput(f"The server at {url} has no drafter that can be swapped. Restart it with its first one.")
    if not before.drafters_folder:
        raise BadInput(f"The server at {url} has no folder of drafters. Start it with DRAFTLINE_DRAFTERS=FOLDER.")
    drafters, source, copy = Path(before.drafters_folder), None, None
    if "/" in given or given.startswith((".", "~")) or node.place(given).exists():
        source = drafter_in(files.locate(node.placed_model(given)))
        given, copy = _copy_in(source, drafters)
    if source is None or Path(source).parent == drafters:  # A drafter that comes back keeps its origin.
        source = next((served.source for served in reversed(before.swaps) if served.name == given), source)
    earlier = (one for one in reversed(before.swaps) if one.name == given or (one.name, one.source) == (None, source))
    promoted = promoted_acceptance_length or next((one.promoted_acceptance_length for one in earlier), None)
    request = SwapRequest(name=given[:255], source=source, promoted_acceptance_length=promoted)
    try:
        after = _call(url, SWAP_ROUTE, request)
    except BadInput as refusal:
        if not copy:
            raise
        shutil.rmtree(copy)
        raise BadInput(printable(refusal.cause.replace(copy.name, str(source)))) from None
    _delete_old_copies(drafters, after)
    return after


def _copy_in(source: str, drafters: Path) -> tuple[str, Path | None]:
    """Returns the drafter's name in the server's folder, and its path there if this call has made it."""
    if Path(source).parent == drafters:
        return Path(source).name, None
    folder = _folder_of(source)
    if not drafters.is_dir():
        raise BadInput(
            printable(
                f"The server reads drafters only from {drafters}, which is not on this machine. Copy the drafter's "
                "folder into it, and give only that folder's name."
            )
        )
    try:
        copy = drafters / copy_name(folder)
        is_new = not copy.exists()
        if is_new or not _is_whole(copy):
            remove_drafts(copy)
            with atomic(copy) as draft:
                draft.mkdir()
                for path in drafter_files(folder):
                    shutil.copyfile(path, draft / path.name)
    except (OSError, ValueError, LookupError) as error:
        raise BadInput(printable(f"Can't copy {source} into {drafters}: {error}")) from error
    return copy.name, copy if is_new else None


def _is_whole(copy: Path) -> bool:
    return all(path.is_file() for path in drafter_files(copy)) and copy_name(copy) == copy.name


def _folder_of(source: str) -> Path:
    """Downloads a drafter that is on the Hub."""
    if manifest_of(source):
        raise BadInput(f"{source} is a checkpoint. `draftline export` makes a drafter of it.")
    RunFolder.check_if_recorded(source)
    if not (config := files.find(source, "config.json")):
        raise BadInput(f"{source} is not a drafter: it has no config.json.")
    if files.find(source, "mask_embedding.pt"):
        raise BadInput(f"{source} has a mask_embedding.pt, which is a pickle. Only safetensors are loaded.")
    if missing := [name for name in files.shard_names(source) if not files.find(source, name)]:
        raise BadInput(f"{source} has no {missing[0]}. Only safetensors weights are loaded.")
    return config.parent


def _delete_old_copies(drafters: Path, status: ServerStatus) -> None:
    """Only `swap`'s own copies are deleted, and only those that this server has had."""
    kept = {served.path for served in status.swaps[-_COPIES_KEPT:]} | {status.command_line_drafter}
    for name in {served.name or "" for served in status.swaps}:
        if COPY_NAME.fullmatch(name) and str(drafters / name) not in kept:
            shutil.rmtree(drafters / name, ignore_errors=True)


def _call(url: str, route: str, request: SwapRequest | None = None) -> ServerStatus:
    try:
        url, key = plain_url(url), node.api_key()
    except ValueError as error:
        raise BadInput(f"--url {error}.") from None
    try:
        response = httpx.request(
            "POST" if request else "GET",
            url + route,
            json=request and request.model_dump(),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_SWAP_SECONDS if request else _STATUS_SECONDS,
            trust_env=False,  # No proxy is used.
        )
    except httpx.TransportError as error:
        raise RetryableError(f"The server at {url} does not answer: {str(error).rstrip('.')}.") from error
    if response.status_code in (401, 403):
        advice = "VLLM_API_KEY is not its key." if key else "Export its key as VLLM_API_KEY."
        raise BadInput(f"The server at {url} refuses this client. {advice}")
    if response.status_code == 404:
        raise BadInput(
            f"The server at {url} does not have draftline's plugin, or that is not its base URL. Install draftline "
            f"beside its vLLM, and start it with VLLM_PLUGINS={NAME}, DRAFTLINE_DRAFTERS and DRAFTLINE_RECORD."
        )
    try:
        if response.status_code == 400:
            raise BadInput(printable(f"The server at {url} refuses the swap. {response.json()['detail']}"))
        return ServerStatus.model_validate_json(response.raise_for_status().content)
    except (httpx.HTTPStatusError, ValueError, LookupError):
        text = response.text.replace(key, "...") if key else response.text
        raise ServerFault(printable(f"The server at {url} answered {response.status_code}: {text[:500]}")) from None
