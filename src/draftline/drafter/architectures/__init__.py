"""The drafter architectures, one file each.

To add one, write a file beside `dflash.py` and name its class in the table below. The class is a subclass of `DFlash`,
and its `build` returns a subclass of `drafter.model.Drafter`. Both classes say which of their members to override.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from draftline.drafter.architectures.dflash import DFlash

# The values of `drafter.architecture`. A file is imported only when it is needed, so it may import torch.
ARCHITECTURES = {
    "dflash": "draftline.drafter.architectures.dflash.DFlash",
    "dflash2": "draftline.drafter.architectures.dflash2.DFlash2",
    "dspark": "draftline.drafter.architectures.dspark.DSpark",
}


def architecture_class(name: str) -> "type[DFlash]":
    module, _, attribute = ARCHITECTURES[name].rpartition(".")
    return getattr(import_module(module), attribute)
