"""How the target will be served is set once, and everything follows it."""

import json
from itertools import pairwise

import huggingface_hub
import numpy as np
import pytest
import torch

from commands import serve_args, small_job
from drafters import random_drafter, small_spec
from draftline.data.prepare import prepare_corpus
from draftline.data.render import Renderer
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import save_drafter
from draftline.errors import BadInput
from draftline.evaluation.results import Attempt, Evaluation, Options, Trial
from draftline.extraction import vllm_engine
from draftline.runs.drafters import read_serving_settings
from draftline.target.config import default_mask_token, read_target
from draftline.target.sampler import choose
from draftline.target.serving import Sampling, ServingSettings
from draftline.target.shared import load_shared

TEMPLATE = (
    "{{ greeting }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture
def job(tmp_path, dense):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    target = {"chat_template": str(tmp_path / "chat.jinja"), "template_kwargs": {"greeting": "Hi."}, "revision": "v2"}
    return small_job(tmp_path, dense, target=target, data={"temperature": 0.7, "top_k": 20, "thinking": False})


@pytest.fixture
def step(job):
    shared = load_shared(job.target, torch.device("cpu"), torch.float32)
    return Step(random_drafter(small_spec(job.target)), shared, Objective())


def test_the_data_is_rendered_with_the_template_and_its_arguments(job):
    def opening(job):
        return Renderer(job.target.name).tokenizer.decode(prepare_corpus(job, None, lambda _: None)[0][0].input_ids)[
            :10
        ]

    assert opening(job).startswith("Hi.[user]")
    assert opening(job.with_values({"target.template_kwargs": {"greeting": "Yo."}})).startswith("Yo.[user]")


def test_the_serve_line_the_server_the_benchmark_and_the_drafter_get_the_same_settings(tmp_path, job, step):
    command = serve_args(job)
    flags = dict(pairwise(command))
    assert (flags["--revision"], flags["--chat-template"]) == ("v2", str(tmp_path / "chat.jinja"))
    assert json.loads(flags["--default-chat-template-kwargs"]) == {"greeting": "Hi.", "enable_thinking": False}
    assert json.loads(flags["--override-generation-config"]) == {"temperature": 0.7, "top_p": 1, "top_k": 20}
    assert "--revision=v2" in vllm_engine.arguments(job)
    assert (
        small_job(tmp_path, job.target.name, run={"device": "cuda"}, data={"temperature": 0.7}).bench.temperature == 0.7
    )
    save_drafter(tmp_path / "drafter", step, job.target, serving=job.serving)
    assert read_serving_settings(str(tmp_path / "drafter")).model_dump() == job.serving.model_dump()


def test_thinking_is_given_once(tmp_path, dense):
    target = {"template_kwargs": {"enable_thinking": False}}
    assert small_job(tmp_path, dense, target=target).data.thinking is False
    with pytest.raises(BadInput, match="disagree"):
        small_job(tmp_path, dense, target=target, data={"thinking": True})


def test_every_file_of_a_hub_target_comes_from_its_revision(dense, monkeypatch):
    asked = set()

    def download(repo_id, filename, revision):
        asked.add((repo_id, revision))
        if not (dense / filename).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(filename)
        return dense / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    target = read_target("some/model", revision="refs/pr/1")
    assert default_mask_token(target) == 3
    load_shared(target, torch.device("cpu"), torch.float32)
    assert asked == {("some/model", "refs/pr/1")}


@pytest.mark.parametrize(("top_p", "top_k", "kept"), [(1, 2, 2), (0.75, 0, 3), (0.75, 3, 2), (0.01, 0, 1)])
def test_top_k_is_applied_before_top_p(top_p, top_k, kept):
    torch.manual_seed(0)
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(2000, 4)
    assert choose(logits, Sampling(1.0, top_p, top_k)).unique().tolist() == list(range(kept))


def test_at_a_temperature_validation_holds_drafts_to_the_sampled_text(job, step):
    step.drafter.propose = lambda pack, drafted: torch.full_like(drafted.candidates[:, 0], 9)
    mask, states = np.ones(21, bool), torch.randn(21, 3, job.target.hidden_size)
    example, packer = Example(np.full(21, 9), mask, states, all_anchors(mask)), Packer(step.drafter.spec, 99, 99)
    lengths = [
        measure(step, packer, [example], serving).acceptance_length for serving in (ServingSettings(), job.serving)
    ]
    assert lengths == [1, 4]


def test_evaluate_gives_each_band_of_context_lengths_its_own_score_and_ratio():
    trial = Trial(
        "file", 24, (Attempt([0] * 12 + [3] * 3, None, None), Attempt([1] * 12, None, None)), prompt_tokens=500
    )
    first, second = (Evaluation.of([trial], index, "", 3, Options(), ServingSettings(), 0, 0) for index in (0, 1))
    assert {band: score.value for band, score in first.by_context.items()} == {"under 512": 1, "512 to 1,024": 4}
    assert [ratio.value for ratio in second.over_first_by_context.values()] == [2, 0.5]
