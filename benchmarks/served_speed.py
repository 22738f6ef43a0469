"""Times the line that draftline prints for Qwen3.6-27B's shape, beside no speculation and the MTP head, on one GPU.

    python benchmarks/served_speed.py [KEY=VALUE ...] [--lengths 3 7,7,5,3,3] [--mtp-lengths 5,5,4,2,2] [--together 2]

The weights are dummies in FP8, and the acceptance is assumed: vLLM accepts each drafted token at 0.78 after the one
before, for every method. So this shows what a round costs, and not which drafter is better. Each cell has the measured
tokens a second, and in brackets the model's figure as a share of it.

`--lengths` and `--mtp-lengths` add other lines. Each is one length, or a length for each load.
`--together` starts so many servers side by side, which are then timed in turn. Two fit on an H200, and one on an H100.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from draftline.config import load_config
from draftline.drafter.formats import to_config
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.serving.adviser import deployment_on, modelled_choice
from draftline.serving.arms import Setup
from draftline.serving.bench import serving
from draftline.serving.options import Arm
from draftline.serving.speed import ASSUMED_RATE, SpeedModel, assumed_lengths
from draftline.serving.trace import Request, Trace
from draftline.system.tables import table
from reference import REFERENCE_CONFIG, save_reference_shape

LOADS = (1, 8, 32, 64, 128)  # The line is chosen for bench.concurrency, and timed beyond it.
FEWEST_REQUESTS = 8  # at any load. The acceptance of one response differs from its mean by about 8%.
# vLLM's own CUDA graphs end at 512 tokens, and the time of a larger batch then depends on the host. These cover the
# batches of this load, and are fewer, so they are captured sooner.
GRAPHS = {
    "prefill_cudagraph_capture_token_sizes": [*range(256, 640, 32), *range(640, 1025, 64), 1280],
    "decode_cudagraph_capture_request_sizes": [1, 2, 4, *range(8, 65, 8), 80, 96, 112, 120, 128],
}
FLAGS = [
    "--load-format=dummy",
    "--quantization=fp8",
    "--kv-cache-memory-bytes=30G",
    "--gpu-memory-utilization=0.1",
    "--gdn-prefill-backend=triton",
    f"--compilation-config={json.dumps(GRAPHS)}",
]


@dataclass(frozen=True)
class Synthetic(Arm):
    @property
    def options(self) -> dict[str, object]:
        rates = [ASSUMED_RATE**slot for slot in range(1, self.tokens + 1)]
        return super().options | {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}


def random_requests(vocab_size: int) -> Trace:
    """Prompts have 256 tokens, and responses 256 to 320, so that the streams don't keep in step."""
    rng = np.random.default_rng(0)
    return Trace([[Request(rng.integers(vocab_size, size=256), int(rng.integers(256, 321)))] for _ in range(2048)])


def with_lengths(arm: Arm, lengths: str, loads: Sequence[int]) -> Arm:
    return arm.following(dict(zip(loads, map(int, lengths.split(",")), strict=False)))


def prepare(folder: Path, given: argparse.Namespace) -> Setup:
    model = save_reference_shape(folder / "target", given.tokenizer)
    values = {"target.model": str(model), "run.dir": str(folder), "drafter.init": None, "data.thinking": None}
    values |= {"data.temperature": 0, "server.gpus": None, "bench.requests_per_stream": 2, "bench.extra_args": FLAGS}
    config = load_config(REFERENCE_CONFIG, [*(f"{key}={json.dumps(v)}" for key, v in values.items()), *given.overrides])
    job = resolve(config, where := Placement.of(config, together=False))
    job.folder.drafter.mkdir()
    (job.folder.drafter / "config.json").write_text(json.dumps(to_config(job.spec, job.target, "bfloat16")))
    deployment = deployment_on(job, job.spec, where.server, None)
    return Setup(job, where.server[: deployment.tensor_parallel], deployment, {str(job.folder.drafter): job.spec})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--lengths", nargs="*", default=[])
    parser.add_argument("--mtp-lengths", nargs="*", default=[])
    parser.add_argument("--loads", type=int, nargs="+", default=LOADS)
    parser.add_argument("--together", type=int, default=1)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        setup = prepare(Path(folder), given)
        job, (drafter,), lengths = setup.job, setup.drafters, assumed_lengths(setup.job.spec.speculative_tokens)
        line = modelled_choice(job, job.spec, setup.deployment, drafter, lengths).drafter.arm
        setup = replace(setup, job=(job := job.with_values({"bench.concurrency": tuple(given.loads)})))
        arms, mtp_lengths = {"no speculation": Arm("none")}, [*map(str, job.bench.mtp_tokens), *given.mtp_lengths]
        arms |= {f"MTP, {k}": with_lengths(Arm("mtp"), k, given.loads) for k in mtp_lengths}
        arms |= {"the line": line} | {f"drafter, {k}": with_lengths(line, k, given.loads) for k in given.lengths}
        print(f"On {setup.deployment}, the line has {line.tokens} tokens, and the schedule {line.schedule}.")

        def requests(name: str, load: int) -> int:
            return max(job.bench.requests_per_stream, FEWEST_REQUESTS // load * (arms[name].method != "none"))

        model, trace, rows = SpeedModel(job, job.spec, setup.deployment), random_requests(job.target.vocab_size), {}
        for first in range(0, len(arms), given.together):
            with ExitStack() as stack:
                servers = {
                    name: stack.enter_context(serving(setup, Synthetic(**vars(arm)), trace, Path(f"{name}.log")))
                    for name, arm in [*arms.items()][first : first + given.together]
                }
                for measure_at in servers.values():  # No server may still be starting while another is timed.
                    measure_at(1, requests_per_stream=1)
                for name, measure_at in servers.items():
                    rows[name] = {
                        load: measure_at(load, requests_per_stream=requests(name, load)) for load in given.loads
                    }
                    print(name, [round(result.tokens_per_second) for result in rows[name].values()], flush=True)

        cells = [["", *map(str, given.loads), "preemptions", "longest wait, ms"]]
        for name, results in rows.items():
            modelled = model.option(arms[name], lengths).tokens_per_second
            measured = {load: result.tokens_per_second for load, result in results.items()}
            rates = [f"{rate:,.0f} ({modelled[load] / rate:.2f})" for load, rate in measured.items()]
            waits = sum(r.preemptions for r in results.values()), max(r.ttft_p99_ms for r in results.values())
            cells.append([name, *rates, *(f"{figure:,.0f}" for figure in waits)])
        others = [results for name, results in rows.items() if arms[name].method != "dflash"]
        best = {load: max(results[load].tokens_per_second for results in others) for load in given.loads}
        ratios = [f"{rows['the line'][load].tokens_per_second / rate:.2f}x" for load, rate in best.items()]
        print(table([*cells, ["the line over the best other way", *ratios]], right=range(1, len(cells[0]))))


if __name__ == "__main__":
    main()
