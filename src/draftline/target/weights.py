"""How large a target's weights are, and whether they can be had. Downloads none of them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from draftline.target import files


@dataclass(frozen=True)
class Weights:
    size: int = 0  # bytes
    to_download: int = 0
    refusal: str = ""  # why they can't be had
    remedy: str = ""


@cache
def read_weights(model: str) -> Weights:
    index = files.read_json(model, "model.safetensors.index.json")
    paths = {shard: _local(model, shard) for shard in files.shard_names(model)}
    here = sum(path.stat().st_size for path in paths.values() if path)
    missing = [shard for shard, path in paths.items() if not path]
    if not missing:
        return Weights(here)
    if Path(model).is_absolute():
        return Weights(here, 0, f"{model} lacks {missing[0]}.", "Finish its download. Only safetensors are loaded.")

    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:  # a gated model's config may be public or cached, so ask for a shard
        one = get_hf_file_metadata(hf_hub_url(model, missing[0]), timeout=10).size or 0
    except errors.GatedRepoError:
        return Weights(here, 0, f"{model} is gated.", "Accept its terms on the Hub, and set HF_TOKEN in .env.")
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        refusal = f"The Hub did not give {missing[0]} of {model} ({type(error).__name__})."
        return Weights(here, 0, refusal, "Check the network and HF_TOKEN, or set target.model to a folder.")
    size = int(index.get("metadata", {}).get("total_size") or here + one * len(missing))
    return Weights(size, max(0, size - here))


def _local(model: str, name: str) -> Path | None:
    if Path(model).is_absolute():
        return files.find(model, name)

    from huggingface_hub import try_to_load_from_cache

    return Path(cached) if isinstance(cached := try_to_load_from_cache(model, name), str) else None
