"""Models the reference job's hours on eight GPUs, for draftline and for speculators, from the other benchmarks' rates.

    python benchmarks/hours.py --server 10784 --speculators 248.4 --labelled 151.1 --cached 132.8 --overhead 68

The job is 900M tokens, three quarters supervised, each trained on six times. Both get the same server, the same
anchors and the same overhead. speculators runs the target in each of six epochs, and draftline once.
"""

import argparse

from draftline.planning.hours import Costs, Setup, Workload, best_split, forecast
from reference import DOCUMENTS, SPEC, TOKENS

WORK = Workload(SPEC, tokens=900e6, supervised=0.75, documents=900e3, tokens_per_step=49_152)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", type=float, required=True, help="tokens/s on one GPU, from engine.py")
    for name in ("speculators", "labelled", "cached"):
        parser.add_argument(f"--{name}", type=float, required=True, help="ms at 512 anchors, from step.py")
    parser.add_argument("--overhead", type=float, required=True, help="ms a step besides those, from loop.py")
    given = parser.parse_args()
    for name, ms, epochs, passes in (
        ("speculators", given.speculators, 6, 1),
        ("draftline", (given.labelled + 5 * given.cached) / 6, 1, 6),
    ):
        costs = Costs(1 / given.server, ms / 1000 / SPEC.flops(512, DOCUMENTS * TOKENS), given.overhead / 1000)
        setup = Setup(server_gpus=2, workers=6, epochs=epochs, passes=passes, anchors_per_token=0.125)
        for its in (forecast(costs, WORK, setup), best_split(costs, WORK, setup, gpus_per_server=1)):
            split = f"{its.setup.server_gpus} + {its.setup.workers}"
            print(f"{name:12} {split}  {its.hours:5.1f} modelled hours; the trainer waits {its.waiting:.0%}")


if __name__ == "__main__":
    main()
