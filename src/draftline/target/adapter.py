"""Lets a LoRA adapter's folder be the target. It is merged into its base model once, and the result is cached."""

import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from draftline.errors import BadInput
from draftline.system import node
from draftline.system.locks import locked_file
from draftline.system.processes import Child
from draftline.target import files
from draftline.target.identity import weights_identity

WEIGHTS = "adapter_model.safetensors"
_CONFIG = "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer*", "chat_template.*", "generation_config.json")
_LONGEST_MERGE_SECONDS = 3 * 3600  # A merge may have to download its base model.


@dataclass(frozen=True)
class Adapter:
    folder: Path
    base: str  # a Hub name, or a folder's absolute path
    revision: str | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = files.read_json(str(folder), _CONFIG)
        if (kind := settings.get("peft_type")) != "LORA":
            raise BadInput(f"{folder} is an adapter of the type {kind}. Only LoRA adapters are merged.")
        if not (folder / WEIGHTS).is_file():
            raise BadInput(f"{folder} has no {WEIGHTS}. Only safetensors are loaded.")
        advice = f"Set base_model_name_or_path in {folder / _CONFIG} to the model's 16-bit checkpoint."
        if not (named := settings.get("base_model_name_or_path")):
            raise BadInput(f"{folder} does not name its base model. {advice}")
        try:
            base = files.locate(node.placed_model(named))
            config = files.read_json(files.at_revision(base, settings.get("revision")), "config.json")
        except BadInput as error:
            raise BadInput(f"The adapter's base model is not available: {error} {advice}") from None
        if not config or config.get("quantization_config"):
            problem = "is quantised" if config else "has no config.json"
            raise BadInput(f"The adapter's base model, {base}, {problem}. {advice}")
        return cls(folder, base, settings.get("revision"))

    @property
    def base_locator(self) -> str:
        return files.at_revision(self.base, self.revision)

    def digest(self) -> str:
        """Changes whenever the merged model would."""
        digest = hashlib.sha256((weights_identity(self.base_locator) or self.base_locator).encode())
        for pattern in (_CONFIG, WEIGHTS, *_TOKENIZER_FILES):
            for path in sorted(filter(Path.is_file, self.folder.glob(pattern))):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]


def merged_if_adapter(name: str, trust_remote_code: bool) -> str:
    """Returns the folder of the merged model if `name` is an adapter's folder, and otherwise `name` itself."""
    is_adapter = Path(name).is_absolute() and files.find(name, _CONFIG) and files.read_weights(name).refusal
    if not is_adapter:
        return name
    from huggingface_hub import cached_assets_path

    adapter = Adapter.read(Path(name))
    merged = cached_assets_path("draftline", "merged", adapter.digest()) / adapter.folder.name
    still_merging = BadInput(f"Another command is still merging {name}. Try again when it has finished.")
    with locked_file(merged.parent / ".lock", _LONGEST_MERGE_SECONDS, still_merging):
        if not merged.is_dir():
            print(f"Merging the adapter {name} into {adapter.base}. The result is kept in {merged}.", file=sys.stderr)
            _merge(adapter, merged, trust_remote_code)
    return str(merged)


def _merge(adapter: Adapter, out: Path, trust_remote_code: bool) -> None:
    """A child does the work, so that this process imports no torch and does not keep the model's memory."""
    arguments = [str(adapter.folder), str(out), *["--trust-remote-code"] * trust_remote_code]
    child = Child("The merge", ["draftline.target.merging", *arguments], os.environ, out.parent / ".merge.log")
    try:
        if child.process.wait():
            failure = child.failure()
            raise BadInput(failure.cause) if child.exit_status == BadInput.exit_status else failure
    finally:
        child.stop(grace_seconds=10)
