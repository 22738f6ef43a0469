"""The GPUs whose speed draftline can model, with the figures on NVIDIA's data sheets."""

import re
from dataclasses import dataclass

from draftline.errors import BadInput

# Each link's GB/s in a reduction among a node's GPUs. These are assumed, and the doctor measures the real figure.
_PCIE_4, _PCIE_5, _NVLINK_3, _NVLINK_4, _NVLINK_5 = 8, 15, 150, 300, 600


@dataclass(frozen=True)
class Card:
    name: str
    gib: float  # what is left after the driver's share
    bf16_tflops: float  # dense, with sums in fp32
    fp8_tflops: float | None  # None if it has no FP8 products
    memory_gb_per_second: float
    link_gb_per_second: float

    @property
    def memory_bytes(self) -> int:
        return int(self.gib * 2**30)


CARDS = (
    Card("RTX PRO 6000", 95, 504, 1008, 1597, _PCIE_5),
    Card("B200", 178, 2250, 4500, 7700, _NVLINK_5),
    Card("H200", 139.8, 989, 1979, 4800, _NVLINK_4),
    Card("H100", 79.2, 989, 1979, 3350, _NVLINK_4),
    Card("H100 NVL", 93, 835, 1671, 3900, _PCIE_5),
    Card("H100 PCIe", 79.2, 756, 1513, 2000, _PCIE_5),
    Card("A100", 79.2, 312, None, 2039, _NVLINK_3),
    Card("A100 PCIe", 79.2, 312, None, 1935, _PCIE_4),
    Card("A100 40GB", 39.4, 312, None, 1555, _NVLINK_3),
    Card("L40S", 44.4, 362, 733, 864, _PCIE_4),
    Card("RTX 6000 Ada", 47.4, 364, 728, 960, _PCIE_4),
    Card("RTX 5090", 31.3, 210, 419, 1792, _PCIE_5),
    Card("RTX 4090", 23.5, 165, 330, 1008, _PCIE_4),
)


def find_card(name: str) -> Card:
    """Finds a card by its name in any spelling, such as `h100-pcie`, or by the longer name that nvidia-smi gives."""
    given = re.sub(r"[^a-z0-9]", "", name.lower())

    def words(card: Card) -> list[str]:
        return card.name.lower().removeprefix("rtx ").split()

    matches = [card for card in CARDS if all(word in given for word in words(card))]
    if not matches or "gh200" in given or "gb200" in given:
        raise BadInput(f"`{name}` is not a known GPU. Choose from: {', '.join(card.name for card in CARDS)}.")
    return max(matches, key=lambda card: (len(words(card)), -card.gib))
