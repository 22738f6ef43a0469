"""Gathers what a model card says beyond a run's config, and uploads an export to the Hugging Face Hub."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from draftline.drafter.formats import serving_flags
from draftline.errors import BadInput, DraftlineError, RunFailed
from draftline.jobs.job import Job
from draftline.publishing.model_card import Benchmark, CardFacts, SpeedUp
from draftline.runs.folder import RunFolder
from draftline.runs.scores import Verdict
from draftline.serving.advice import Advice
from draftline.serving.arms import Arm
from draftline.serving.parsers import parser_flags
from draftline.serving.report import Report
from draftline.target import files
from draftline.target.config import Target

_LICENCE_KEYS = ("license", "license_name", "license_link")


def card_facts(
    job: Job, folder: RunFolder, step: int, repository: str | None, base_model: str | None, licence: str | None
) -> CardFacts:
    verdict = None
    with suppress(BadInput, FileNotFoundError):  # The card then says that there is none.
        verdict = Verdict.read(folder.verdict)
    return CardFacts(
        repository=repository,
        target=base_model,
        licence={"license": licence} if licence else _licence_of(job.target),
        licence_is_targets=not licence,
        verdict=verdict,
        benchmark=_newest_benchmark(folder, step),
        serving_flags=[*parser_flags(job), *serving_flags(job.target)],
    )


def _licence_of(target: Target) -> dict[str, str]:
    """Returns the licence that the target's own card states, if it has a card that does."""
    from huggingface_hub import metadata_load

    with suppress(BadInput, ValueError, yaml.YAMLError):
        card = files.find(files.at_revision(target.name, target.revision), "README.md")
        stated = (card and metadata_load(card)) or {}
        return {key: stated[key] for key in _LICENCE_KEYS if isinstance(stated.get(key), str)}
    return {}


def _newest_benchmark(folder: RunFolder, step: int) -> Benchmark | None:
    """Returns the run's newest benchmark of this step's weights."""
    written = {str(folder.checkpoint(step)): 0.0}  # when each copy of those weights was written
    for drafter in (folder.drafter, folder.best):
        with suppress(BadInput):
            if files.read_json(str(drafter), "config.json").get("draftline_step") == step:
                written[str(drafter)] = (drafter / "config.json").stat().st_mtime
    for path in sorted(folder.bench.glob("*/bench.json"), reverse=True):
        if report := Report.read(path.parent):
            for name, time in written.items():
                if time <= path.stat().st_mtime and _speed_ups(report, name):
                    return _benchmark_of(report, name)
    return None


def _benchmark_of(report: Report, drafter: str) -> Benchmark:
    """Gives the serve line that the benchmark advises. Without one, it gives what did best at the lowest load."""
    advice = report.advice if report.advice and report.advice.drafter == drafter else None
    setting = f"{report.setting} {advice.verdict()}" if advice else report.setting
    if advice and advice.pays_up_to:
        arm = Arm.advised(advice)
        rows = [
            row._replace(speculative_tokens=_scheduled(advice, row.concurrency)) for row in _speed_ups(report, arm.name)
        ]
        return Benchmark(setting, rows, arm.tokens, arm.options)
    rows = _speed_ups(report, drafter)
    return Benchmark(setting, rows, rows[0].speculative_tokens, {})


def _scheduled(advice: Advice, concurrency: int) -> int:
    return [tokens for first, _, tokens in advice.schedule if first <= concurrency][-1]


def _speed_ups(report: Report, arm: str) -> list[SpeedUp]:
    return sorted(SpeedUp(*(getattr(row, key) for key in SpeedUp._fields)) for row in report.best() if row.arm == arm)


def check_hub_name(name: str | None, option: str) -> None:
    if name is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise BadInput(f"{option} is `{name}`. Give a name on the Hub, as owner/name.")


def open_repository(name: str, public: bool) -> None:
    """Makes the repository if it does not exist. One that is already public is refused unless `public` is set."""
    from huggingface_hub import HfApi, errors

    hub = HfApi()
    with _explained(
        BadInput, f"Can't make {name} on the Hub", "Check the name, and set HF_TOKEN to a token that may write."
    ):
        try:
            hub.create_repo(name, private=not public)
            return
        except errors.HfHubHTTPError:
            if not hub.repo_exists(name):
                raise
        is_private = hub.repo_info(name).private
    if not (is_private or public):
        raise BadInput(f"{name} exists and is public, so everybody would see the drafter. Add --public to allow that.")
    if is_private and public:
        raise BadInput(f"{name} exists and is private. Make it public on the Hub, or leave out --public.")


def upload(out: Path, name: str, message: str) -> None:
    from huggingface_hub import HfApi

    again = f"The export is whole, so try again with `{shlex.join(['hf', 'upload', name, str(out), '.'])}`."
    with _explained(RunFailed, f"Can't upload to {name}", again):
        HfApi().upload_folder(repo_id=name, folder_path=out, commit_message=message)


@contextmanager
def _explained(kind: type[DraftlineError], failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client also raises the errors of its HTTP library and of Xet.
        raise kind(f"{failure}: {' '.join(str(error).split())} {advice}") from None
