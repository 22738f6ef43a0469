"""Describes where a target is served, and on what traffic."""

from pydantic import BaseModel

from draftline.system.cards import Card, find_card

STAND_IN_CARD = "H100"


class Deployment(BaseModel, frozen=True):
    card_name: str = STAND_IN_CARD
    is_card_assumed: bool = True  # It is, on a CPU and on a GPU whose data sheet we don't have.
    gpu_bytes: int = find_card(STAND_IN_CARD).memory_bytes
    tensor_parallel: int = 1
    prompt_tokens: float = 256  # of a mean request
    response_tokens: float = 288

    @property
    def card(self) -> Card:
        return find_card(self.card_name)

    def __str__(self) -> str:
        gpus = f"{self.tensor_parallel} {self.card_name} GPUs" if self.tensor_parallel > 1 else f"one {self.card_name}"
        lengths = f"prompts of {self.prompt_tokens:,.0f} tokens and responses of {self.response_tokens:,.0f}"
        return f"{gpus}{' (assumed)' * self.is_card_assumed}, with {lengths}"
