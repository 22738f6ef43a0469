"""Runs speculators' own trainer for race.py: `race_peer.py SECONDS SAVES FLAGS...`, with that trainer's own flags.

It trains for that many seconds, with its linear schedule spread over them, and saves the drafter at even intervals.
Its clock counts only its steps. It is charged nothing for its first steps, which compile, nor for its attention masks.
Compiling the function that builds those takes minutes on torch 2.11, so it runs uncompiled.
"""

import json
import os
import sys
import time
from collections import deque
from itertools import count
from pathlib import Path

import torch
from speculators.losses import utils as losses
from speculators.models.dflash import core
from speculators.train import cli
from speculators.train.config import TrainConfig
from speculators.train.trainer import Trainer
from torch.optim.lr_scheduler import LambdaLR

FREE_STEPS, WARMUP_SHARE = 5, 0.04  # The warm-up is as long as draftline's.
mask_events: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()


def timed_block_mask(*arguments, **keywords):
    mask_events.append(events := (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
    events[0].record()
    mask = core.create_block_mask(*arguments, **keywords)
    events[1].record()
    return mask


class TimedTrainer(Trainer):
    allowed_seconds: float
    all_saves: int

    def run_training(self) -> None:
        self.seconds, self.saves = 0.0, 0
        self.schedulers = [LambdaLR(optimizer, self.rate_factor) for optimizer in self.optimizers]
        for epoch in count():
            self.train_epoch(epoch, step_callback=self.after_step)

    def rate_factor(self, _step: int) -> float:
        share = self.seconds / self.allowed_seconds
        return max(0, min(share / WARMUP_SHARE, (1 - share) / (1 - WARMUP_SHARE)))

    def after_step(self) -> None:
        if self.global_step <= FREE_STEPS:
            self.restart_clock()
            return
        self.read_clock()
        if self.seconds >= self.allowed_seconds * (self.saves + 1) / self.all_saves:
            torch.cuda.synchronize()
            self.read_clock()
            self.save()
            if self.saves == self.all_saves:
                os._exit(0)  # Its data loader would take a minute to end in the middle of an epoch.
            self.restart_clock()

    def read_clock(self) -> None:
        self.seconds += (now := time.perf_counter()) - self.last_reading
        self.last_reading = now
        while mask_events and mask_events[0][1].query():  # Waiting for an event would slow the trainer down.
            start, end = mask_events.popleft()
            self.seconds -= start.elapsed_time(end) / 1000

    def restart_clock(self) -> None:
        torch.cuda.synchronize()
        mask_events.clear()
        self.last_reading = time.perf_counter()

    def save(self) -> None:
        folder = Path(self.config.save_path)
        weights = {name: t.bfloat16() if t.is_floating_point() else t for name, t in self.model.state_dict().items()}
        self.model.save_pretrained(folder / str(self.saves), state_dict=weights)
        with (folder / "clock.jsonl").open("a") as clock:
            print(json.dumps({"save": self.saves, "step": self.global_step, "seconds": self.seconds}), file=clock)
        self.saves += 1


def main() -> None:
    TimedTrainer.allowed_seconds, TimedTrainer.all_saves = float(sys.argv.pop(1)), int(sys.argv.pop(1))
    core._compiled_create_block_mask, cli.Trainer = timed_block_mask, TimedTrainer
    for name, loss in losses._FUSED_LOSS_FN_MAP.items():  # Their Triton kernels fail inside torch.compile.
        losses._FUSED_LOSS_FN_MAP[name] = torch.compiler.disable(loss)
    cli.main(TrainConfig.resolve())


if __name__ == "__main__":
    main()
