"""slotrain: a parameter-server trainer for click-through-rate models."""

from slotrain.errors import InputError, SlotrainError

__all__ = ["InputError", "SlotrainError"]
