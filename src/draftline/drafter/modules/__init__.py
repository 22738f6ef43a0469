"""The torch modules of each architecture. To add some, write a file beside `dspark.py` and name its class below."""

from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.model import Drafter
from draftline.drafter.modules.dflash2 import DFlash2Drafter
from draftline.drafter.modules.dspark import DSparkDrafter
from draftline.drafter.spec import DrafterSpec

MODULES: dict[type[DFlash], type[Drafter]] = {DFlash: Drafter, DFlash2: DFlash2Drafter, DSpark: DSparkDrafter}


def build_drafter(spec: DrafterSpec) -> Drafter:
    """Returns a drafter with random weights."""
    return MODULES[type(spec.architecture)](spec)
