"""Scores by the length of the context, and plans for long rows."""

import numpy as np
import pytest
import torch

import targets
from commands import small_job
from drafters import random_drafter, small_spec
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.estimate import Estimate
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.evaluation.verdict import SetComparison, Verdict
from draftline.planning.workload import estimate_workload
from draftline.target.config import read_target
from draftline.target.shared import load_shared


def test_each_band_of_context_has_the_score_of_its_own_responses(dense):
    target = read_target(str(dense))
    spec, shared = small_spec(target), load_shared(target, torch.device("cpu"), torch.float32)
    step, packer = Step(random_drafter(spec), shared, Objective()), Packer(spec, 9999, 999)
    step.drafter.propose = lambda pack, _: torch.zeros(pack.labelled.numel(), dtype=torch.long)
    # The drafter always proposes token 0, which is right in the early response, and wrong in the late one.
    position = np.arange(1200)
    mask = (position >= 100) & (position <= 140) | (position >= 1100) & (position <= 1120)
    states, labels = torch.randn(1200, 3, spec.hidden_size), (position > 500).astype(int)
    examples = [Example(position % 99, mask, states, all_anchors(mask), labels, group=group) for group in (7, 8)]
    bands = measure(step, packer, examples).by_context
    scores = {band: (stats.tokens, stats.acceptance_length, stats.conversations) for band, stats in bands.items()}
    assert scores == {512: (80, 4, 2), 2048: (40, 1, 2)}


@pytest.mark.parametrize(
    ("conversations", "lines", "ending"),
    [
        ({512: 50}, 1, "contexts of 512 tokens or more."),
        ({512: 50, 1024: 20, 4096: 3}, 4, "4,096 tokens or more, and too little for 1,024 to 2,048 or 2,048 to 4,096."),
        ({1024: 50}, 1, "1,024 tokens or more, and too little for under 512."),
    ],
)
def test_the_verdict_says_for_which_lengths_it_has_no_evidence(conversations, lines, ending):
    def scores(count):
        start, best = Estimate(2.0, None), Estimate(3.0, None)
        return SetComparison(conversations=count, start=start, best=best, ratio=Estimate(1.5, (1.4, 1.6)))

    bands = {band: scores(count) for band, count in conversations.items()}
    verdict = Verdict(outcome="better", step=4, is_paired=True, held_out=scores(50), by_context=bands)
    assert len(notes := verdict.context_notes()) == lines
    assert notes[-1].endswith(ending)
    assert notes[-1] in verdict.as_status()["verdict_text"]
    assert lines == 1 or notes[1].startswith("With a context of 512 to 1,024 tokens: better. It has 3.00 against 2.00")


def test_a_plan_takes_no_response_to_be_longer_than_its_limit(tmp_path):
    data = {"files": ["absent.jsonl"], "max_tokens": 32_000, "max_new_tokens": 7168, "regenerate": True}
    job = small_job(tmp_path, targets.save_reference_config(tmp_path), data=data | {"thinking": True})
    work, assumed = estimate_workload(job, None, row_tokens=32_000)
    assert work.generated_tokens == pytest.approx(job.data.max_samples * 7168)
    assert "22% of them are the response" in assumed[0]
