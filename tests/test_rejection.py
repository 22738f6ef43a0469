"""Sampled drafts are scored as speculative sampling would accept them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from drafters import random_drafter, small_spec
from draftline.drafter.acceptance import AcceptanceStats, measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.pack import Example, Packer
from draftline.drafter.rejection import thresholds
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import save_drafter
from draftline.evaluation.results import Options
from draftline.evaluation.trials import run_trials
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.serving import ServingSettings
from draftline.target.shared import SharedWeights, load_shared

VOCABULARY, WIDTH, PROMPT, LENGTH = 12, 32, 2, 14
EXTRA = {"min_p": 0.05, "repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.1}
PLAIN = ServingSettings(temperature=1.0, draft_sample_method="probabilistic")
LIMITED = PLAIN.model_copy(update={"temperature": 0.7, "top_p": 0.9, "top_k": 8, "extra_sampling": EXTRA})


class Chain:
    """A toy target whose hidden states depend only on the last token, with a random drafter."""

    def __init__(self, dense, architecture, serving, tokens=None):
        torch.manual_seed(1)
        head = torch.randn(VOCABULARY, WIDTH) / WIDTH**0.5
        self.shared = SharedWeights(torch.randn(VOCABULARY, WIDTH), head, torch.ones(WIDTH), 1e-6)
        self.states, self.sampling, self.tokens = torch.randn(VOCABULARY, 3, WIDTH), serving.sampling, tokens
        sizes = {"hidden_size": WIDTH, "vocab_size": VOCABULARY if tokens is None else len(tokens), "head_dim": 8}
        spec = small_spec(read_target(str(dense)), architecture=architecture, target_vocab_size=VOCABULARY, **sizes)
        self.step = Step(random_drafter(spec), self.shared, Objective(), tokens).eval()
        self.packer = Packer(spec, 400, 400)

    def example(self, text, anchors=None):
        mask = np.arange(len(text)) >= PROMPT
        return Example(np.array(text), mask, self.states[text], all_anchors(mask) if anchors is None else anchors)

    def p(self, text):
        logits = self.shared.final_norm(self.states[text[-1:], -1]) @ self.shared.head.T
        temperature, top_p, top_k, min_p, repetition, presence, frequency = self.sampling
        logits = RepetitionPenaltyLogitsProcessor(float(repetition))(torch.tensor([text]), logits)
        counts = torch.tensor(text[PROMPT:]).long().bincount(minlength=VOCABULARY)
        logits = (logits - frequency * counts - presence * (counts > 0)) / temperature
        for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or VOCABULARY), TopPLogitsWarper(top_p)):
            logits = warper(None, logits)
        return logits[0].softmax(-1)

    def q(self, hidden, previous):
        drafter, head, previous = self.step.drafter, self.step.head, torch.tensor([previous])
        logits, tokens = head @ hidden, torch.arange(VOCABULARY) if self.tokens is None else self.tokens
        if hasattr(drafter, "markov_head"):
            logits = logits + drafter.markov_head.markov_w2.weight @ drafter.markov_head.markov_w1(previous)[0]
        if hasattr(drafter, "candidate_selector"):
            tokens = logits.topk(drafter.top_k).indices
            logits = drafter.candidate_selector(hidden[None], head, tokens[None], previous)[0]
        return torch.zeros(VOCABULARY).scatter(0, tokens, (logits / self.sampling.temperature).softmax(-1))

    @torch.no_grad()
    def speculate(self, count):
        """Plain speculative sampling. Returns the texts, and the rounds that they took."""
        texts, rounds = torch.randint(VOCABULARY, (count, PROMPT)).tolist(), 0
        for text in texts:
            text.append(draw(self.p(text)))
        while unfinished := [text for text in texts if len(text) < LENGTH]:
            packs = self.packer.packs(self.example(text, np.array([len(text) - 1])) for text in unfinished)
            hidden = torch.cat([self.step.drafter(pack, self.shared.embedding) for pack in packs])
            rounds += len(unfinished)
            for text, block in zip(unfinished, hidden.unflatten(0, (len(unfinished), -1)), strict=True):
                for slot in block:
                    p, q = self.p(text), self.q(slot, text[-1])
                    if torch.rand(()) * q[token := draw(q)] >= p[token]:
                        text.append(draw((p - q).clamp(min=0)))
                        break
                    text.append(token)
                else:
                    text.append(draw(self.p(text)))
        return [text[:LENGTH] for text in texts], rounds


def draw(distribution):
    return int(distribution.multinomial(1))


@pytest.mark.parametrize(
    ("architecture", "serving", "tokens"),
    [
        (DFlash(), PLAIN, None),
        (DFlash2(selector_rank=8, selector_top_k=6), LIMITED, None),
        (DSpark(markov_rank=2), LIMITED, torch.tensor([1, 2, 3, 4, 6, 7, 8, 9, 11])),
    ],
    ids=["dflash", "dflash2", "dspark"],
)
def test_the_score_is_that_of_speculative_sampling(dense, architecture, serving, tokens):
    chain = Chain(dense, architecture, serving, tokens)
    texts, rounds = chain.speculate(400)
    examples = list(map(chain.example, texts))
    sampled = measure(chain.step, chain.packer, examples, serving)
    greedy = measure(chain.step, chain.packer, examples, serving.model_copy(update={"draft_sample_method": "greedy"}))
    assert sampled.rounds == pytest.approx(rounds, rel=0.025)
    assert greedy.rounds > 1.1 * rounds


def test_the_target_s_probabilities_have_every_sampling_parameter(dense):
    chain = Chain(dense, DFlash(), LIMITED)
    (text,), _ = chain.speculate(1)
    example = chain.example(text)
    flat = replace(chain.shared, head=torch.zeros(VOCABULARY, WIDTH))  # This gives the draws alone.
    found = thresholds(example, chain.shared, LIMITED.sampling) - thresholds(example, flat, PLAIN.sampling)
    expected = [chain.p(text[:at])[text[at]].item() for at in range(PROMPT + 1, LENGTH)]
    assert np.exp(found[PROMPT + 1 :]) / VOCABULARY == pytest.approx(expected, rel=1e-4)


def test_the_draws_depend_on_neither_the_packs_nor_the_workers(dense):
    chain = Chain(dense, DSpark(markov_rank=2), LIMITED)
    examples = list(map(chain.example, chain.speculate(20)[0]))
    small = replace(chain.packer, max_tokens=0, max_anchors=5)
    shares = (measure(chain.step, small, part, LIMITED) for part in (examples[:7], examples[7:]))
    assert sum(shares, AcceptanceStats()).documents == measure(chain.step, chain.packer, examples, LIMITED).documents


def test_another_model_s_text_does_not_flatter_an_untrained_drafter(dense):
    chain = Chain(dense, DFlash(), PLAIN)
    step = Step(chain.step.drafter, replace(chain.shared, norm_gain=torch.full((WIDTH,), 20.0)), Objective())
    examples = list(map(chain.example, torch.randint(VOCABULARY, (20, 40)).tolist()))
    assert measure(step, chain.packer, examples, PLAIN).acceptance_length < 1.15


@pytest.mark.parametrize(
    "architecture", [DFlash(), DFlash2(selector_rank=8), DSpark(markov_rank=8)], ids=lambda a: a.name
)
def test_evaluate_and_validation_count_the_same_rounds(tmp_path, dense, architecture):
    target, cpu = read_target(str(dense)), torch.device("cpu")
    serving = PLAIN.model_copy(update={"temperature": 3.0, "extra_sampling": {"repetition_penalty": 1.3}})
    spec, model, prompt = small_spec(target, architecture=architecture), TargetModel(target, cpu, torch.float32), [5, 6]
    step = Step(random_drafter(spec), load_shared(target, cpu, torch.float32), Objective())
    save_drafter(tmp_path / "drafter", step, target)
    (trial,) = run_trials({str(tmp_path / "drafter"): spec}, target, [("", prompt)], Options(200), serving, print)
    torch.manual_seed(0)
    text = prompt + model.generate([prompt], [200], serving.sampling)[0]
    mask = np.arange(len(text)) >= len(prompt)
    example = Example(np.array(text), mask, model.states([text], (1, 3, 5))[0], all_anchors(mask))
    stats = measure(step, Packer(spec, 999, 999), [example], serving)
    assert trial.tokens == stats.tokens > stats.rounds == len(trial.attempts[0].chain)
