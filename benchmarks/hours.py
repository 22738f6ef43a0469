"""Models the reference job's hours on eight GPUs, for draftline and for speculators, from the other benchmarks' rates.

    python benchmarks/hours.py --server 12400 --speculators 292 --labelled 174 --cached 156 --optimizer 57 \\
        --overhead 13 --generation 3700 --bandwidth 15

The job is the shipped config's: 100,000 rows of 3,300 tokens, of which the target writes 3,000, each trained on six
times. Both get the same regeneration, server, anchors, optimizer and traffic, with none of the traffic overlapped.
speculators runs the target in each of six epochs, and draftline once. Starts, validation and checkpoints are left out.
"""

import argparse
from dataclasses import replace

from draftline.config import load_config
from draftline.drafter.architectures import ARCHITECTURES
from draftline.jobs.traffic import crossing_seconds
from draftline.planning.hours import Costs, Setup, Workload, forecast
from reference import DOCUMENTS, REFERENCE_CONFIG, SPEC, TOKENS

GPUS, ROWS, PROMPT, RESPONSE = 8, 100_000, 300, 3000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", type=float, required=True, help="states a second on one GPU")
    for name in ("speculators", "labelled", "cached"):
        parser.add_argument(f"--{name}", type=float, required=True, help="ms at 512 anchors, from step.py")
    parser.add_argument(
        "--overhead", type=float, required=True, help="ms a step that workers don't share, from loop.py"
    )
    parser.add_argument("--optimizer", type=float, default=0, help="ms of the optimizer on one worker, from loop.py")
    parser.add_argument("--generation", type=float, help="generated tokens a second on one GPU. Default: no such stage")
    parser.add_argument("--bandwidth", type=float, default=15, help="GB/s on each link, from the doctor")
    parser.add_argument("--batch-tokens", type=int, default=load_config(REFERENCE_CONFIG).train.batch_tokens)
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="dflash2")
    given = parser.parse_args()
    spec = replace(SPEC, architecture=ARCHITECTURES[given.architecture]())
    length = PROMPT + RESPONSE
    work = Workload(
        spec,
        tokens=ROWS * length,
        supervised=RESPONSE / length,
        documents=ROWS,
        tokens_per_step=given.batch_tokens - length / 2,
        generated_tokens=ROWS * RESPONSE,
    )
    for name, ms, epochs, passes in (
        ("speculators", given.speculators, 6, 1),
        ("draftline", (given.labelled + 5 * given.cached) / 6, 1, 6),
    ):
        costs = Costs(
            served_token=1 / given.server,
            flop=ms / 1000 / spec.flops(512, DOCUMENTS * TOKENS),
            step=given.overhead / 1000,
            optimizer=given.optimizer / 1000,
            traffic=crossing_seconds(spec, given.bandwidth * 1e9),
            generated_token=1 / (GPUS * given.generation) if given.generation else 0,
        )
        splits = {n: forecast(costs, work, Setup(n, GPUS - n, epochs, passes, 0.125)) for n in range(1, GPUS)}
        for estimate in (splits[2], min(splits.values(), key=lambda split: split.hours)):  # The config has 2 servers.
            print(
                f"{name:12} {estimate.setup.server_gpus} + {estimate.setup.workers}  {estimate.hours:5.1f} modelled "
                f"hours: {estimate.regeneration_hours:.1f} to regenerate, {estimate.stages['train']:.1f} to train. "
                f"The trainer waits {estimate.traffic:.0%} for traffic, and {estimate.waiting:.0%} for states."
            )


if __name__ == "__main__":
    main()
