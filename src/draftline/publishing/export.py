"""`draftline export` writes a checkpoint's weights as a drafter's folder, with a model card."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from draftline.drafter.formats import Form, check_form, format_for
from draftline.errors import BadInput
from draftline.jobs import preflight
from draftline.jobs.job import Job
from draftline.publishing.hub import check_hub_name, open_repository, upload
from draftline.publishing.model_card import TEMPLATE_FILE, Publication, model_card
from draftline.publishing.names import target_name
from draftline.runs.checkpoints import Manifest, best_of, damage, step_of
from draftline.runs.drafters import read_spec
from draftline.runs.folder import RunFolder
from draftline.runs.settings import Settings
from draftline.system import node
from draftline.system.storage import make_folder, write_atomically
from draftline.target.config import read_target


@dataclass(frozen=True)
class _Source:
    settings: Settings
    step: int
    path: Path  # a checkpoint, or a drafter in the run's folder

    @classmethod
    def choose(cls, folder: RunFolder, choice: str) -> Self:
        saved = {step_of(path): path for path in folder.checkpoints()}
        drafter = folder.best if choice == "best" and folder.best.is_dir() else folder.drafter
        if not saved and choice in ("best", "last") and drafter.is_dir():
            if problem := folder.drafter_damage(drafter):
                raise BadInput(f"{problem} The run has no checkpoint to take the weights from.")
            return cls(folder.read_settings(), folder.step_in(drafter) or 0, drafter)
        if choice == "best" and (unreadable := folder.unreadable_checkpoints()):
            raise BadInput(
                f"The manifest.json of {unreadable[0]} is damaged, and that may be the best checkpoint. "
                "Give another checkpoint's step with --checkpoint."
            )
        best, last = best_of(folder.checkpoints()), max(saved, default=-1)
        named = {"last": last, "best": best.step if best else last}
        if (step := int(choice) if choice.isdecimal() else named.get(choice, -1)) not in saved:
            steps = f"It has those of steps {', '.join(map(str, saved))}" if saved else "It has none yet"
            raise BadInput(f"{folder.path} has no checkpoint `{choice}`. {steps}. Give last, best or a step.")
        return cls.of(saved[step])

    @classmethod
    def of(cls, checkpoint: Path) -> Self:
        if (problem := damage(checkpoint)) or not (manifest := Manifest.read(checkpoint)):
            raise BadInput(f"{checkpoint} is damaged: {problem}. Choose another with --checkpoint.")
        return cls(manifest.settings, manifest.step, checkpoint)


def export(
    run_dir: Path | str,
    out: Path | str,
    form: Form | None = None,
    checkpoint: str = "best",
    dtype: Literal["bfloat16", "float32"] | None = None,
    model: str | None = None,
    *,
    push: str | None = None,
    public: bool = False,
    licence: str | None = None,
    base_model: str | None = None,
) -> str:
    """Exports a checkpoint, and returns a message that says what was done.

    `run_dir` is a run's folder or one of its checkpoints. `model` is the target's new location, if it has moved.
    `push` names a repository on the Hub, and `base_model` is the Hub's name for a target that is in a folder.
    """
    check_hub_name(push, "--push")
    check_hub_name(base_model, "--base-model")
    if public and not push:
        raise BadInput("--public applies only to an upload. Name the repository with --push.")
    run_dir, out = node.place(run_dir).resolve(), node.place(out)
    _check_folders(run_dir, out)
    if (run_dir / "manifest.json").is_file():
        in_a_run = run_dir.parent.name == "checkpoints"
        folder, source = RunFolder(run_dir.parents[1] if in_a_run else run_dir), _Source.of(run_dir)
    else:
        source = _Source.choose(folder := RunFolder(run_dir), checkpoint)
    began = source.settings.target
    target = read_target(node.placed_model(model or began.model), began.trust_remote_code, began.revision)
    job = Job(settings=source.settings.with_values({"target.model": target.name}), target=target)
    spec = read_spec(stored := str(source.path.resolve()), target)
    check_form(form := form or format_for(spec, target), spec, target)
    make_folder(out.parent, "folder")
    preflight.require("train", "torch")

    import torch

    from draftline.drafter.store import Contents, load_drafter, write_drafter
    from draftline.target.shared import load_shared

    drafter, tokens = load_drafter(stored, spec)
    weights = drafter.state_dict()
    if dtype not in (None, "bfloat16", "float32"):
        raise BadInput(f"The dtype is {dtype!r}. Give bfloat16 or float32.")
    weight_dtype = getattr(torch, dtype or ("bfloat16" if job.run.device == "cuda" else "float32"))
    head = None if tokens is None else load_shared(target, torch.device("cpu"), weight_dtype).head[tokens]
    weights = {name: weight.to(weight_dtype) for name, weight in weights.items()}
    serving, publication = job.serving, Publication(push, base_model, licence)
    card = model_card(job, folder, stored, source.step, form, publication)
    contents = Contents(spec, weights, tokens, head, card=card, serving=serving, trained_steps=source.step)
    if push:
        open_repository(push, public)
    # speculators' format names the target, and its library loads it from there. So only an upload drops a local path.
    named = replace(target, name=base_model or (target_name(target.name) if push else target.name))
    write_drafter(out.resolve(), contents, named, form)
    if serving.chat_template_file and serving.chat_template:
        write_atomically(out / TEMPLATE_FILE, serving.chat_template)
    said = [*folder.metrics.warnings(), f"Exported step {source.step:,} to {out}, in the {form} format."]
    said.append(f"{out / 'README.md'} has its scores, and says how to serve it.")
    if push:
        upload(out, push, f"Add a {spec.architecture.title} drafter from step {source.step}")
        said.append(f"Uploaded it to {push} on the Hub, where it is {'public' if public else 'private'}.")
    elif form == "speculators" and named.name.startswith("/"):
        said.append("Its config.json names the target's folder. Before you publish it, export it with --base-model.")
    if (best := best_of(folder.checkpoints())) and best.step != source.step:
        said.append(f"Step {best.step:,} scored best, and is exported by default.")
    return "\n".join(said)


def _check_folders(run_dir: Path, out: Path) -> None:
    if not run_dir.is_dir():
        raise BadInput(f"{run_dir} is not a run's folder.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} exists, and is not an empty folder. Choose another.")
    if node.volume() and not out.resolve().is_relative_to(node.place("runs")):
        raise BadInput(f"{out} would be lost with this container. Export to a folder under runs/.")
