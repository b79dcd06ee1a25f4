"""What the tests of all built-in models share."""

from slotrain import nn
from slotrain.trainer.models import NAMES

#: Those that score every label of any slots, with no argument. The others have tests of their own.
GENERAL = tuple(name for name in NAMES if name not in ("esmm", "two_tower"))


def one_tensor(result):
    """Of what a model returns: its own loss, or else the logits of `click` or of all labels."""
    if isinstance(result, nn.Output):
        return result.loss
    return result["click"] if isinstance(result, dict) else result
