"""The steps of Muon's Newton-Schulz iteration. A run stores them with its settings, which need no torch."""

Steps = tuple[tuple[float, float, float], ...]  # Each takes a singular value s to a s + b s^3 + c s^5.

# These are minimax fits, by the method of Polar Express (Amsel and others), with a margin of 2% for rounding. Together
# they take [0.002, 1] into [0.63, 1.37].
MINIMAX_STEPS: Steps = (
    (8.0510, -21.8253, 15.3367),
    (3.9607, -2.7280, 0.4871),
    (3.6878, -2.6496, 0.4952),
    (2.8290, -2.0423, 0.4327),
)
