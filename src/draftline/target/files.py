"""Finds a model's files in a folder or on the Hub, and says how large its weights are."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from draftline.errors import BadInput

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # A vision tower needs one of these.


def locate(model: str) -> str:
    """Returns the absolute path if the model is a folder, and otherwise the Hub name as it was given."""
    path = Path(model).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise BadInput(f"{model} is not a folder. Give a model's folder, or its Hub name as owner/name.")
    return model


def at_revision(model: str, revision: str | None) -> str:
    """Returns `owner/name@revision`, which the functions below take too. A folder has no revisions."""
    return f"{model}@{revision}" if revision and not Path(model).is_absolute() else model


def _repository(model: str) -> dict[str, Any]:
    name, _, revision = model.partition("@")
    return {"repo_id": name, "revision": revision or None}


def find(model: str, name: str) -> Path | None:
    """Returns the path of a model's file, and downloads it if needed. Returns None if the model has no such file."""
    if Path(model).is_absolute():
        path = Path(model, name)
        return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(filename=name, **_repository(model)))
    except errors.GatedRepoError as error:
        raise BadInput(f"{model} is gated. Accept its terms on the Hub, and export HF_TOKEN.") from error
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        if name != "config.json":  # Offline, a file that is not in the cache is assumed not to exist.
            return None
        raise BadInput(f"{model} is not a folder, is not cached, and could not be downloaded from the Hub.") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise BadInput(
            f"{model} is neither a folder nor a model that you can access on the Hub. "
            "Check the name; for a private model, export HF_TOKEN."
        ) from error
    except PermissionError as error:
        raise BadInput(
            f"This user can't use the model cache: {error}. Change its owner, or choose another MODEL_CACHE or HF_HOME."
        ) from error


def read_json(model: str, name: str) -> dict[str, Any]:
    """Returns the contents of a model's JSON file, or an empty dict if the model has no such file."""
    path = find(model, name)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from error


def shard_names(model: str) -> list[str]:
    """Returns the names of a model's safetensors files."""
    index = read_json(model, "model.safetensors.index.json")
    return sorted({*index["weight_map"].values()}) if index else ["model.safetensors"]


def tensor_names(model: str) -> list[str]:
    """Returns the names of a model's tensors, or none if that would need a download of its weights."""
    if index := read_json(model, "model.safetensors.index.json"):
        return list(index["weight_map"])
    if not (path := local_file(model, "model.safetensors")):
        return []
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as weights:
            return list(weights.keys())
    except SafetensorError:  # Whatever loads the file reports the damage.
        return []


@dataclass(frozen=True)
class Weights:
    size: int  # bytes
    to_download: int = 0
    refusal: str = ""  # the reason why the weights are not available
    remedy: str = ""


@cache
def read_weights(model: str) -> Weights:
    index = read_json(model, "model.safetensors.index.json")
    paths = {shard: local_file(model, shard) for shard in shard_names(model)}
    local_bytes = sum(path.stat().st_size for path in paths.values() if path)
    missing = [shard for shard, path in paths.items() if not path]
    if not missing:
        return Weights(local_bytes)
    if Path(model).is_absolute():
        return Weights(
            local_bytes, 0, f"{model} lacks {missing[0]}.", "Finish its download. Only safetensors are loaded."
        )

    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:  # A gated model's config may be public or cached, so access is checked on a shard.
        url = hf_hub_url(filename=missing[0], **_repository(model))
        shard_bytes = get_hf_file_metadata(url, timeout=10).size or 0
    except errors.GatedRepoError:
        return Weights(local_bytes, 0, f"{model} is gated.", "Accept its terms on the Hub, and set HF_TOKEN in .env.")
    except Exception as error:  # The Hub's client also raises the errors of its HTTP library.
        refusal = f"Can't download {missing[0]} of {model} from the Hub ({type(error).__name__})."
        return Weights(local_bytes, 0, refusal, "Check the network and HF_TOKEN, or set target.model to a folder.")
    size = int(index.get("metadata", {}).get("total_size") or local_bytes + shard_bytes * len(missing))
    return Weights(size, max(0, size - local_bytes))


def local_file(model: str, name: str) -> Path | None:
    if Path(model).is_absolute():
        return find(model, name)

    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(filename=name, **_repository(model))
    return Path(cached) if isinstance(cached, str) else None


def hub_hash(model: str, name: str) -> str | None:
    """Returns the Hub's hash of a file, without downloading it, or None if the Hub does not give one."""
    if (cached := local_file(model, name)) and cached.is_symlink():
        return cached.readlink().name  # The cache names each file by that hash.

    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(filename=name, **_repository(model)), timeout=10).etag
    except Exception:  # `read_weights` explains these errors, if the weights are needed.
        return None
