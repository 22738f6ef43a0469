"""`draftline export`: a checkpoint's weights as a drafter's folder, with a model card."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from draftline.config import Config, load_config, parse_config
from draftline.drafter.formats import Form, check_form, format_for
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.run import node, preflight
from draftline.run.checkpoints import Manifest, best_of, damage
from draftline.run.folder import RunFolder
from draftline.run.storage import make_folder
from draftline.target.checkpoint import read_target
from draftline.train.card import model_card


@dataclass(frozen=True)
class _Source:
    config: Config
    step: int
    checkpoint: Path | None  # None for the run's drafter/

    @classmethod
    def choose(cls, folder: RunFolder, choice: str) -> Self:
        saved = {int(path.name.removeprefix("step-")): path for path in folder.checkpoints()}
        if not saved and choice == "last" and folder.drafter.is_dir():
            return cls(load_config(folder.config), folder.status.read().step, None)
        best = best_of(folder.checkpoints())
        named = {"last": max(saved, default=None), "best": best and best.step}
        if (step := int(choice) if choice.isdecimal() else named.get(choice)) not in saved or step is None:
            steps = f"It has those of steps {', '.join(map(str, saved))}" if saved else "It has none yet"
            raise BadInput(f"{folder.path} has no checkpoint `{choice}`. {steps}. Give last, best or a step.")
        if (found := damage(saved[step])) or not (manifest := Manifest.read(saved[step])):
            raise BadInput(f"{saved[step]} is damaged: {found}. Choose another with --checkpoint.")
        sections: dict[str, Any] = {}
        for dotted, value in manifest.settings.items():
            section, key = dotted.split(".")
            sections.setdefault(section, {})[key] = value
        return cls(parse_config(sections), step, saved[step])


def export(
    run_dir: Path | str,
    out: Path | str,
    form: Form | None = None,
    checkpoint: str = "last",
    dtype: Literal["bfloat16", "float32"] | None = None,
    model: str | None = None,
) -> str:
    """`run_dir` may be one of a run's checkpoints, and `model` the target's new place. Returns what was done."""
    run_dir, out = node.place(run_dir), node.place(out)
    if (run_dir / "manifest.json").is_file():
        run_dir, checkpoint = run_dir.resolve().parents[1], run_dir.resolve().name.removeprefix("step-")
    if not run_dir.is_dir():
        raise BadInput(f"{run_dir} is not a run's folder.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} exists, and is not an empty folder. Choose another.")
    folder = RunFolder(run_dir)
    source = _Source.choose(folder, checkpoint)
    config, target = source.config, read_target(model or source.config.target.model)
    spec = DrafterSpec.of(config, target)
    check_form(form := form or format_for(spec, target), spec, target)
    make_folder(out.parent, "folder")
    preflight.require("train", "torch")

    import torch

    from draftline.drafter.store import Contents, load_drafter, write_drafter
    from draftline.target.shared import load_shared
    from draftline.train.parts import open_tensors

    if source.checkpoint:
        weights = {key.removeprefix("weight/"): its for key, its in open_tensors(source.checkpoint, "weight/").items()}
        tokens = open_tensors(source.checkpoint, "draft_tokens").get("draft_tokens")
    else:
        drafter, tokens = load_drafter(str(folder.drafter.resolve()), spec)
        weights = drafter.state_dict()
    if (width := len(weights["norm.weight"])) != target.width:
        raise BadInput(f"This drafter has width {width}, and {target.name} has {target.width}.")
    as_trained = getattr(torch, dtype or ("bfloat16" if config.run.device == "cuda" else "float32"))
    head = None if tokens is None else load_shared(target, torch.device("cpu"), as_trained).head[tokens]
    weights = {name: weight.to(as_trained) for name, weight in weights.items()}
    card = model_card(config, spec, form, source.step, folder.metrics.read())
    write_drafter(out.resolve(), Contents(spec, weights, tokens, head, config.data.thinking, card), target, form)
    return f"Exported step {source.step:,} to {out}, in the {form} format."
