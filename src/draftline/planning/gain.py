"""Models how fast the target would be served with the drafter that a job is about to train."""

import numpy as np

from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.planning.hours import Workload
from draftline.planning.node import Node
from draftline.serving.advice import Advice
from draftline.serving.adviser import deployment_on, modelled_choice
from draftline.serving.deployment import Deployment
from draftline.serving.line import serve_line
from draftline.serving.speed import assumed_lengths
from draftline.system import machine
from draftline.system.cards import find_card


def expected_serving(job: Job, work: Workload, node: Node, acceptance: float | None) -> tuple[Advice, str]:
    """Returns the advice that such a drafter would get, and a sentence on the acceptance that is assumed for it."""
    spec, length = job.spec, work.tokens / work.documents
    known = Deployment(prompt_tokens=length * (1 - work.supervised), response_tokens=length * work.supervised)
    if name := node.details.get("gpu"):
        card = {"card_name": name, "gpu_bytes": find_card(name).memory_bytes, "is_card_assumed": False}
        known = known.model_copy(update=card)
    gpus = () if name or job.run.device == "cpu" else machine.visible_gpus()
    deployment, lengths = deployment_on(job, spec, gpus, known), _lengths(spec.speculative_tokens, acceptance)
    choice = modelled_choice(job, spec, deployment, str(job.folder.drafter), lengths)
    line = serve_line(job, choice.arm(choice.is_faster), spec, deployment)
    advice = Advice(deployment=deployment, basis="assumed", choice=choice, serves_drafter=choice.is_faster, line=line)
    sentence = f"The drafter reaches an acceptance length of {lengths[-1]:.2f} with {spec.speculative_tokens} tokens."
    return advice, sentence + " Give --acceptance if you know." * (acceptance is None)


def _lengths(most: int, acceptance: float | None) -> list[float]:
    """Takes each token to be accepted at the one rate that gives this acceptance length for the whole block."""
    if acceptance is None:
        return assumed_lengths(most)
    if not 1 <= acceptance <= most + 1:
        raise BadInput(
            f"--acceptance is {acceptance}. With {most} speculative tokens, it lies between 1 and {most + 1}."
        )
    rates = np.linspace(0, 1, 1001)
    return assumed_lengths(most, float(np.interp(acceptance, [assumed_lengths(most, r)[-1] for r in rates], rates)))
