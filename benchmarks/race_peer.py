"""Runs speculators' own trainer for race.py, with its own flags, and saves the drafter after each epoch.

Its clock counts only its steps. It is charged nothing for its first steps, which compile, nor for its attention masks.
Compiling the function that builds those takes minutes on torch 2.11, so it runs uncompiled.
"""

import json
import time
from pathlib import Path

import torch
from speculators.losses import utils as losses
from speculators.models.dflash import core
from speculators.train import cli
from speculators.train.config import TrainConfig
from speculators.train.trainer import Trainer

FREE_STEPS = 5
mask_events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []


def timed_block_mask(*arguments, **keywords):
    mask_events.append(events := (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
    events[0].record()
    mask = core.create_block_mask(*arguments, **keywords)
    events[1].record()
    return mask


class TimedTrainer(Trainer):
    def run_training(self) -> None:
        folder, self.seconds = Path(self.config.save_path), 0.0
        for epoch in range(self.config.num_epochs):
            self.restart_clock()
            self.train_epoch(epoch, step_callback=lambda: self.global_step > FREE_STEPS or self.restart_clock())
            torch.cuda.synchronize()
            masks = sum(start.elapsed_time(end) for start, end in mask_events) / 1000
            self.seconds += time.perf_counter() - self.began - masks
            weights = {
                name: t.bfloat16() if t.is_floating_point() else t for name, t in self.model.state_dict().items()
            }
            self.model.save_pretrained(folder / str(epoch), state_dict=weights)
            with (folder / "clock.jsonl").open("a") as clock:
                print(json.dumps({"epoch": epoch, "step": self.global_step, "seconds": self.seconds}), file=clock)

    def restart_clock(self) -> None:
        torch.cuda.synchronize()
        mask_events.clear()
        self.began = time.perf_counter()


if __name__ == "__main__":
    core._compiled_create_block_mask, cli.Trainer = timed_block_mask, TimedTrainer
    for name, loss in losses._FUSED_LOSS_FN_MAP.items():  # Their Triton kernels fail inside torch.compile.
        losses._FUSED_LOSS_FN_MAP[name] = torch.compiler.disable(loss)
    cli.main(TrainConfig.resolve())
