"""Describes each architecture: its options, its names, its checks and its size.

Nothing here may import torch, because `plan` and `prepare` run without it. The modules are in `drafter/modules/`.
"""

from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.architectures.dspark import DSpark

# The values of `drafter.architecture`.
ARCHITECTURES = {architecture.name: architecture for architecture in (DFlash, DFlash2, DSpark)}
