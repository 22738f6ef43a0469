"""Finds a model's files, in a folder or on the Hub."""

import json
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


def find(model: str, name: str) -> Path | None:
    """One file of a located model, downloaded if need be. None if the model has no such file."""
    if Path(model).is_absolute():
        path = Path(model, name)
        return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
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
