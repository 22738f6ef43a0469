"""Finds a model's files in a folder or on the Hub, and says how large its weights are."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from draftline.errors import BadInput


def locate(model: str) -> str:
    """A folder's absolute path, or else the Hub name as given."""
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
    """One file of a located model, downloaded if need be. None if the model has no such file."""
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
        if name != "config.json":  # offline, a cached model is whatever its cache holds
            return None
        raise BadInput(f"{model} is not a folder, is not cached, and the Hub did not give it.") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise BadInput(
            f"{model} is neither a folder nor a model that the Hub gives you. "
            "Check the name; for a private model, export HF_TOKEN."
        ) from error
    except PermissionError as error:
        raise BadInput(
            f"The model cache refuses this user: {error}. Change its owner, or choose another MODEL_CACHE or HF_HOME."
        ) from error


def read_json(model: str, name: str) -> dict[str, Any]:
    """A JSON file of a located model. Empty if the model has no such file."""
    path = find(model, name)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from error


def shard_names(model: str) -> list[str]:
    """The safetensors files of a located model."""
    index = read_json(model, "model.safetensors.index.json")
    return sorted({*index["weight_map"].values()}) if index else ["model.safetensors"]


@dataclass(frozen=True)
class Weights:
    size: int = 0  # bytes
    to_download: int = 0
    refusal: str = ""  # why they can't be had
    remedy: str = ""


@cache
def read_weights(model: str) -> Weights:
    index = read_json(model, "model.safetensors.index.json")
    paths = {shard: _local(model, shard) for shard in shard_names(model)}
    here = sum(path.stat().st_size for path in paths.values() if path)
    missing = [shard for shard, path in paths.items() if not path]
    if not missing:
        return Weights(here)
    if Path(model).is_absolute():
        return Weights(here, 0, f"{model} lacks {missing[0]}.", "Finish its download. Only safetensors are loaded.")

    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:  # a gated model's config may be public or cached, so ask for a shard
        one = get_hf_file_metadata(hf_hub_url(filename=missing[0], **_repository(model)), timeout=10).size or 0
    except errors.GatedRepoError:
        return Weights(here, 0, f"{model} is gated.", "Accept its terms on the Hub, and set HF_TOKEN in .env.")
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        refusal = f"The Hub did not give {missing[0]} of {model} ({type(error).__name__})."
        return Weights(here, 0, refusal, "Check the network and HF_TOKEN, or set target.model to a folder.")
    size = int(index.get("metadata", {}).get("total_size") or here + one * len(missing))
    return Weights(size, max(0, size - here))


def _local(model: str, name: str) -> Path | None:
    if Path(model).is_absolute():
        return find(model, name)

    from huggingface_hub import try_to_load_from_cache

    return (
        Path(cached) if isinstance(cached := try_to_load_from_cache(filename=name, **_repository(model)), str) else None
    )
