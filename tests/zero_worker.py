"""One worker of test_optimizers.py. It trains with each optimizer, and counts what its collectives move."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from commands import some_settings
from drafters import random_drafter, random_examples, small_spec
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.pack import Packer
from draftline.drafter.step import Objective, Step
from draftline.target.config import read_target
from draftline.target.shared import load_shared
from draftline.train.zero import ZeroEngine, join_workers


class Traffic(TorchDispatchMode):
    """Counts elements as a ring moves them, in which an all-reduce is a reduce-scatter and then an all-gather."""

    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "c10d":
            largest = max(leaf.numel() for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
            self.elements += largest * (2 if "allreduce" in function.name() else 1)
        return function(*arguments, **keywords or {})


def main(model, folder, rank, workers):
    join_workers(cpu := torch.device("cpu"), rank, workers, f"file://{folder}/meet-{workers}", 100)
    target = read_target(model)
    spec = small_spec(target, architecture=DSpark(markov_rank=16))
    packer, examples = Packer(spec, 999, 999), random_examples(target, spec, [30, 20, 40])
    for optimizer in ("adamw", "muon"):
        step = Step(random_drafter(spec), load_shared(target, cpu, torch.float32), Objective())
        engine = ZeroEngine(step, some_settings(train={"optimizer": optimizer, "lr": 1e-3}).train)
        engine.warm_up(packer.blank(torch.float32))

        def save(name, engine=engine):
            state = dict(engine.gather_state())
            if rank == 0:
                save_file(state, folder / name)

        for _ in range(2):
            with Traffic() as traffic:
                engine.update(packer.packs(examples[rank::workers]), slots=50, lr=1e-3)
        save(f"{optimizer}-{workers}")
        if workers > 1:
            (folder / f"{optimizer}-units").write_text(str(traffic.elements / spec.parameters))
            engine.scatter_state(load_file(folder / f"{optimizer}-1").__getitem__, 2)
            save(f"{optimizer}-{workers}-restored")
    distributed.barrier()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
