"""Says what decides the target's responses, so that a stored response is used only by a job that would write it too."""

import hashlib
import json
from typing import Any

from draftline.jobs.job import Job
from draftline.target import files

WEIGHTS, SMALL_FILES = "the target's weights", "the target's config or tokenizer"
# A response that has ended by itself is the same whatever these are. The target's files say all that a revision does.
NOT_OF_THE_WRITER = ("--model", "data.max_tokens", "data.max_new_tokens", "target.revision")
_SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def generation_settings(job: Job, model: str | None = None) -> dict[str, Any]:
    """Returns everything that decides a response, apart from the prompt. `model` is the target's name at an API."""
    data, serving, target = job.data, job.serving, job.target
    paths = (files.find(target.locator, name) for name in _SMALL_FILES)
    contents = [path and hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    stop_tokens = files.read_json(target.locator, "generation_config.json").get("eos_token_id")
    return {
        WEIGHTS: target.weights or target.name,
        SMALL_FILES: settings_digest([contents, stop_tokens]),
        "--model": None if model == target.name else model,
        "--temperature": serving.sampling.temperature,
        "data.top_p": serving.sampling.top_p,
        "data.top_k": serving.sampling.top_k,
        "data.max_tokens": data.max_tokens,
        "data.max_new_tokens": data.max_new_tokens,
        "data.thinking": serving.thinking,
        "target.revision": serving.revision,
        "target.chat_template": serving.chat_template,
        "target.template_kwargs": serving.template_kwargs,
    } | serving.sampling.extra


def writer_of(settings: dict[str, Any]) -> str:
    """Returns the digest of the weights and the settings that a regenerated row holds."""
    return settings_digest({key: value for key, value in settings.items() if key not in NOT_OF_THE_WRITER})


def settings_digest(settings: Any) -> str:
    """1 and 1.0 are the same setting."""
    text = json.dumps(json.loads(json.dumps(settings), parse_int=float), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
