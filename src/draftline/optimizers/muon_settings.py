"""The details of Muon that no config gives. A run stores them with its settings, which need no torch."""

from pydantic import BaseModel

Steps = tuple[tuple[float, float, float], ...]  # Each takes a singular value s to a s + b s^3 + c s^5.

# These are minimax fits, by the method of Polar Express (Amsel and others), with a margin of 2% for rounding. Together
# they take [0.002, 1] into [0.63, 1.37].
MINIMAX_STEPS: Steps = (
    (8.0510, -21.8253, 15.3367),
    (3.9607, -2.7280, 0.4871),
    (3.6878, -2.6496, 0.4952),
    (2.8290, -2.0423, 0.4327),
)


class MuonSettings(BaseModel, frozen=True):
    steps: Steps  # of the Newton-Schulz iteration
    momentum: float
    adamw_factor: float  # on the rate of the weights that are left to AdamW: gains, convolutions and tables
    halved_side: int | None  # A matrix whose shorter side is at least this is orthogonalized in two halves.


# The second set learns faster from random weights. No warm start has been swept with it.
FOR_A_WARM_START = MuonSettings(steps=MINIMAX_STEPS, momentum=0.95, adamw_factor=1, halved_side=None)
FROM_SCRATCH = MuonSettings(steps=MINIMAX_STEPS, momentum=0.85, adamw_factor=5, halved_side=2048)
