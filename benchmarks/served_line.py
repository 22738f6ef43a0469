"""Times the line that a finished run has printed, beside no speculation.

    python benchmarks/served_line.py benchmarks/middle.yaml run.dir=runs/middle [--lengths 3 7] [--rounds 2]

This tests the line that the model of served speed chooses before any benchmark. `draftline bench` would choose another
by measuring. The servers start side by side, and are timed in turn on bench.prompts. Each cell has the speed-up, and in
brackets the modelled one. `--lengths` adds fixed lengths.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from draftline.config import load_config
from draftline.serving.adviser import advice_on_run
from draftline.serving.arms import Setup
from draftline.serving.bench import choose_trace, serving
from draftline.serving.line import as_scored
from draftline.serving.options import Arm
from draftline.system.tables import table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--lengths", type=int, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_intermixed_args()
    job = (setup := Setup.of(load_config(given.config, given.overrides))).job
    print(advice := advice_on_run(job.folder), flush=True)
    arms = {"no speculation": Arm("none"), "the line": advice.choice.drafter.arm}
    arms |= {f"{tokens} tokens": as_scored(job, advice.drafter, tokens) for tokens in given.lengths}
    trace, loads, rates = choose_trace(job, setup.drafters), advice.choice.loads, defaultdict(list)
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {name: stack.enter_context(serving(setup, arm, trace, logs / name)) for name, arm in arms.items()}
        for measure_at in servers.values():  # No server may still be starting while another is timed.
            measure_at(1, requests_per_stream=1)
        for _, load, name in product(range(given.rounds), loads, servers):
            rates[name, load].append(servers[name](load).tokens_per_second)

    def speed_up(name: str, load: int) -> str:
        measured = statistics.mean(rates[name, load]) / statistics.mean(rates["no speculation", load])
        modelled = advice.choice.drafter.tokens_per_second[load] / advice.choice.none.tokens_per_second[load]
        return f"{measured:.2f}x" + f" ({modelled:.2f})" * (name == "the line")

    rows = [["no speculation, tokens/s", *(f"{statistics.mean(rates['no speculation', load]):,.0f}" for load in loads)]]
    rows += [[name, *(speed_up(name, load) for load in loads)] for name in [*arms][1:]]
    print(table([["", *map(str, loads)], *rows], right=range(1, len(loads) + 1)))


if __name__ == "__main__":
    main()
