"""Turns what an earlier release has stored into today's form. No other module knows that there were earlier forms.

The functions take and return plain values, and the tables are frozen: they describe the past, so they never follow
the schema or its defaults. tests/released holds files that each release has written, by the name of its commit.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from itertools import product, takewhile
from pathlib import Path
from typing import Any

Values = dict[str, Any]

# Release 95ea0d6 did not store these settings, and behaved as these values say. A new setting needs an entry here.
_BEFORE_IT_WAS_STORED: Values = {
    "target.revision": None,
    "target.chat_template": None,
    "target.template_kwargs": {},
    "drafter.architecture": "dflash",
    "drafter.options": {},
    "drafter.rope_scaling": {},
    "data.validation_files": [],
    "data.replay_files": [],
    "data.replay_share": 0.0,
    "data.temperature": None,
    "data.top_p": 1.0,
    "data.top_k": 0,
    "data.extra_sampling": {},
    "data.draft_sample_method": "greedy",
    "data.comparison_tokens": 262144,
    "data.short_tokens": None,
    "data.split": "seeded",
    "data.fewest_held_out": 0,
    "data.held_out_for_verdict": [],
    "server.gpu_memory_utilization": None,
    "server.take_turns": False,
    "server.tool_call_parser": None,
    "server.reasoning_parser": None,
    "server.text_sequences": None,
    "server.text_extra_args": [],
    "handoff.gpu_cache": False,
    "train.optimizer": "adamw",
    "train.muon": {"steps": [[3.4445, -4.775, 2.0315]] * 5, "momentum": 0.95, "adamw_factor": 1, "halved_side": None},
    "train.upgrade_lr": None,
    "train.schedule": "cosine",
    "train.cuda_graphs": False,
    "bench.prefix_caching": True,
}
# Releases up to 38ead91 did not record which values the user had asked for. These were their fixed defaults, so a
# run that has another value has asked for it.
_FIXED_DEFAULTS: Values = {
    "run.seed": 0,
    "target.revision": None,
    "target.chat_template": None,
    "target.template_kwargs": {},
    "drafter.init": None,
    "drafter.layers": 5,
    "drafter.block_size": 16,
    "data.validation_files": [],
    "data.max_samples": None,
    "data.thinking": None,
    "data.temperature": None,
    "data.top_p": 1.0,
    "data.top_k": 0,
    "data.regenerate": False,
    "data.max_new_tokens": 2048,
    "data.validation_share": 0.05,
    "data.validation_tokens": 65536,
    "train.epochs": 1,
    "train.passes": 6,
    "train.min_steps": 1,
    "train.anchors_per_token": 0.125,
    "train.loss": "ce",
    "train.position_weights": "dpace",
    "train.dpace_alpha": 0.5,
    "train.warmup_share": 0.04,
    "train.clip_norm": 1.0,
    "bench.prompts": ["sample:instructions", "sample:code"],
    "bench.max_new_tokens": 256,
}
# Those releases chose these values for the machine, unless the user gave them.
_FOR_THE_MACHINE = (
    "run.device", "server.engine", "server.gpus", "server.replicas", "server.tensor_parallel", "server.dtype",
    "server.gpu_memory_utilization", "server.take_turns", "handoff.quota", "handoff.recovery_seconds", "train.gpus",
    "train.workers", "train.window_tokens", "train.step", "train.fp8", "train.cuda_graphs",
)  # fmt: skip
_BY_DEVICE = {"train.batch_tokens": {"cuda": 32768, "cpu": 1024}, "train.pack_tokens": {"cuda": 8192, "cpu": 512}}
# Releases up to 38ead91 chose among these by another rule, which took any text with lone accents for the first.
_EARLIER_CODE_PAGES = (*(f"cp125{n}" for n in "2013456"), "gb18030", "cp950", "cp932", "cp949")
_REGENERATION_SETTINGS = (
    "--temperature", "data.top_p", "data.top_k", "data.max_tokens", "data.max_new_tokens", "data.thinking",
    "target.revision", "target.chat_template", "target.template_kwargs",
)  # fmt: skip


def manifest(stored: Values, checkpoint: Path) -> Values:
    """Migrates a checkpoint's manifest.json."""
    if "chosen" in stored:
        return stored
    settings = _settings(stored["settings"], checkpoint.parent.parent)
    chosen = [key for key, value in settings.items() if _FIXED_DEFAULTS.get(key, value) == value]
    return stored | {"settings": settings, "chosen": chosen}


def run_config(stored: Values, run_dir: Path) -> Values:
    """Migrates a run's config.yaml. Any other config is returned as it is."""
    recorded = stored.get("recorded")
    if not isinstance(recorded, dict) or "chosen" in recorded:
        return stored
    sections = {name: dict(keys) for name, keys in stored.items() if isinstance(keys, dict) and name != "recorded"}
    written = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    settings = _settings(written, run_dir)
    sections.get("data", {}).pop("split", None)  # It is a setting that users can no longer give.
    beyond = {key: value for key, value in settings.items() if written.get(key, ...) != value or key == "data.split"}
    return stored | sections | {"recorded": recorded | {"chosen": _chosen_in(settings), "settings": beyond}}


def drafter_step(config: Values, last_step: int) -> int:
    """Returns the step of a drafter in a run's folder. Release 95ea0d6 recorded none, and wrote only the last."""
    return config.get("draftline_step", last_step)


def last_start(lines: list[str]) -> list[str]:
    """Migrates the stack's record of its last start. Release 95ea0d6 wrote a process id before the time."""
    return [*lines[:-1], *(line.rpartition(" ")[2] for line in lines[-1:])]


def status(stored: Any) -> Any:
    """Migrates a run's status.json. Releases up to 38ead91 stored an error only as its whole text."""
    if not isinstance(stored, dict) or "failure" in stored or not isinstance(text := stored.get("error"), str):
        return stored
    cause, remedy, details = text, None, ""
    if explained := re.fullmatch(r"([^\n]*)\nWhat to do: ([^\n]*)\n*(.*)", text, re.S):
        cause, remedy, details = explained.groups()
    elif quoting := re.fullmatch(r"(.*?)\s(From /[^\n]*:\n.*)", text, re.S):
        cause, details = quoting.groups()
    kind = "BadInput" if stored.get("exit_status") == 2 else "RunFailed"
    return stored | {"failure": {"kind": kind, "cause": cause, "remedy": remedy, "details": details}}


def step_lines(lines: Sequence[Values]) -> Iterator[Values]:
    """Migrates the steps' metrics. Up to 38ead91, a new start showed only in that the server's totals began again."""
    resumed_after, served = 0, 0.0
    for line in lines:
        if line["serving_seconds"] < served:
            resumed_after = line["step"] - 1
        served = line["serving_seconds"]
        yield line if line.get("steps_since_start") else line | {"steps_since_start": line["step"] - resumed_after}


def bench_report(stored: Any) -> Any:
    """Migrates a bench.json. Release 38ead91 named the files of prompts inside the sentence about its setting."""
    setting = stored.get("setting") if isinstance(stored, dict) else None
    if not (named := re.fullmatch(r"(.*? prompts) from (.*)(, for up to .*)", str(setting), re.S)):
        return stored
    return stored | {"setting": named[1] + named[3], "prompt_files": named[2].split(", ")}


def _settings(stored: Values, run_dir: Path) -> Values:
    settings = _BEFORE_IT_WAS_STORED | stored
    template = _template_text(settings["target.chat_template"], run_dir)
    return settings | {"target.template_text": template, "server.port": settings.get("server.port") or 8000}


def _template_text(template: str | None, run_dir: Path) -> str | None:
    """Release 38ead91 stored the name of a template's file. Only a finished run's drafter has the text."""
    if not template or "{" in template:
        return template
    with suppress(OSError, ValueError, KeyError):
        return json.loads((run_dir / "drafter/config.json").read_bytes())["draftline_serving"]["chat_template"]
    with suppress(OSError, UnicodeError):
        return Path(template).read_text(encoding="utf-8-sig")
    return None


def _chosen_in(settings: Values) -> list[str]:
    """Returns the keys that an earlier release has most likely chosen by itself. All others count as the user's."""
    defaults = _FIXED_DEFAULTS | {key: values.get(settings.get("run.device", "")) for key, values in _BY_DEVICE.items()}
    defaults["bench.temperature"] = settings["data.temperature"] or 0
    volume = Path(settings.get("handoff.dir", ""))
    is_own_volume = volume.name.startswith("draftline-") or volume == Path("/states")
    chosen = [key for key, default in defaults.items() if settings.get(key) == default]
    return [*chosen, *_FOR_THE_MACHINE, *["handoff.dir"] * is_own_volume]


def earlier_cache_keys(key: Mapping[str, list[Any]], target: str, resumes: bool) -> list[tuple[list[Any], bool]]:
    """Returns the keys that earlier releases gave the same data, each with whether this run may use that folder.

    Those releases misread some files, so their folders are for the runs that trained on them. The exception is a
    folder that holds the only copy of regenerated responses, which took the target hours. The checkpoint of a run
    with several parts of data does not name their folders, so `resumes` says that it has one and no newer folder.
    """
    data, mix, regenerates = key["data"], key["mix"], bool(key["writer"])
    reader = [3, *key["reader"][1:]]  # Release 38ead91 had this version, and kept each regenerated row apart too.
    if regenerates:  # Those releases knew the weights by their name and their files' times.
        times = sorted((path.name, path.stat().st_mtime_ns) for path in Path(target).glob("*.safetensors"))
        data = [*data, target, times, key["writer"][-1]]
    data = data + key["serving"]
    sources, _, thinking, *_ = mix
    is_plain = thinking is None and not any(count or weight or columns for _, count, weight, columns in sources)
    is_its_own = resumes and not key["split"]  # No earlier release had today's split.
    has_only_copy = regenerates and not key["reading"] and not key["rows"]
    return [*[(data, has_only_copy)] * is_plain, (data + mix, has_only_copy), (data + mix + reader, is_its_own)]


def had_other_sources(run_dir: Path, sources: Sequence[Sequence[Any]]) -> bool:
    """Release 38ead91 kept no rows, but a run that regenerated stored a digest of its files. It wrote that twice.

    Each of `sources` has a source's count, weight and columns, and then the digests of its files.
    """
    copies = (run_dir / ".sources").read_bytes().split(b"\n") if (run_dir / ".sources").exists() else []
    digest = sha256(json.dumps(sources).encode()).hexdigest().encode()
    return len(copies) == 3 and copies[0] == copies[1] != digest


def earlier_readings(has_code_pages: bool, regenerates: bool) -> Iterator[dict[str, Any]]:
    """Yields the ways of reading and rendering the files that give what an earlier release may have given a run."""
    code_pages = (None, *_EARLIER_CODE_PAGES) if has_code_pages else (None,)
    for code_page, turns in product(code_pages, (None,) if regenerates else (None, _turns_with_whole_prompts)):
        if code_page or turns:
            yield {"code_page": code_page, "turns": turns}


def _turns_with_whole_prompts(renderer: Any, conversation: Any, max_tokens: int) -> list[Any]:
    """Release 95ea0d6 tokenised each prompt anew, so it began a document wherever two tokens merged at a border."""
    pairs = zip(renderer.turns(conversation, max_tokens), renderer.prompts(conversation, max_tokens), strict=False)
    return [replace(turn, prompt=prompt) for turn, prompt in pairs]


def regeneration_settings(stored: Values, now: Values, target: str) -> Values:
    """Migrates the settings of a regenerated file. `now` has those of the job that reads it.

    Formats 1 and 2 knew the target only by the last part of its name, and are trusted if that is the same. Format 1 did
    not record three more settings, and always had these values.
    """
    if stored["format"] > 2:
        return stored
    known = {"data.top_p": 1, "data.top_k": 0, "target.template_kwargs": {}} | stored
    settings = {key: known.get(key) for key in _REGENERATION_SETTINGS} | {"--model": now["--model"]}
    is_same = stored["the model"] == Path(now["--model"] or target).name
    return settings | {key: now[key] if is_same else None for key in now if key.startswith("the target's")}


def lost_settings(now: Values) -> Values:
    """A row that names no writer and has left its settings behind is from a release that was greedy by default."""
    return now | {"--temperature": 0}


def earlier_regenerated_cache(target: str, now: Values) -> str:
    """Returns the name of the file in which release 38ead91 cached the same responses."""
    files = sorted((path.name, path.stat().st_mtime_ns) for path in Path(target).glob("*") if path.is_file())
    settings = {key: value for key, value in now.items() if not key.startswith(("the target's", "--model"))}
    key = json.dumps([target, files, {"the model": Path(target).name} | settings])
    return f"{sha256(key.encode()).hexdigest()[:24]}.jsonl"


def offline_weights(read: Callable[[str], Any]) -> str:
    """Returns what format 1 of offline states recorded of the weights. `read` gives a tensor by its name."""
    tensors = (read(name)[:256].float().numpy() for name in ("norm.weight", "embed_tokens.weight"))
    return sha256(b"".join(tensor.tobytes() for tensor in tensors)).hexdigest()


def offline_documents(input_ids: Any, offline_format: int | None) -> list[Any]:
    """Returns the documents that a row of offline states serves.

    Release 95ea0d6 put a stop token after a response that was cut off, and the same data now gives none.
    """
    return [input_ids, input_ids[:-1]] if offline_format == 1 else [input_ids]


class RowsWithoutKeys:
    """The regenerated rows of format 1 have no keys, so they are recognised by the turns before the first answer."""

    def __init__(self) -> None:
        self._offsets: defaultdict[bytes, deque[int]] = defaultdict(deque)

    def add(self, row: Mapping[str, Any], offset: int) -> None:
        if "regenerated" in row:
            self._offsets[self._opening(row["messages"])].append(offset)

    def take(self, messages: Sequence[Mapping[str, Any]]) -> int | None:
        """Returns the offset of a row that opens as this conversation does. Each row is given out once."""
        offsets = self._offsets and self._offsets.get(self._opening(messages))
        return offsets.popleft() if offsets else None

    @staticmethod
    def _opening(messages: Sequence[Mapping[str, Any]]) -> bytes:
        opening = takewhile(lambda message: message["role"] != "assistant", messages)
        return sha256(ascii([(message["role"], message["content"]) for message in opening]).encode()).digest()
