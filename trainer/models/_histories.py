"""The inputs of the models that read each history in view of its target."""

from collections.abc import Iterator

from slotrain.trainer import nn
from slotrain.trainer.ops.lookup import History
from slotrain.trainer.ops.tensor import ModelError


def other_features(x: nn.Inputs, width: int) -> list[nn.Tensor]:
    """All slots but the histories."""
    sparse = [slot for slot in x.slots if slot.holds_keys]
    if all(slot.target is None for slot in sparse):
        raise ModelError(
            "it needs a history: a sparse slot with a max_len, and a target that names the slot"
            " of the candidate"
        )
    pooled = [slot.name for slot in sparse if slot.target is None]
    return [x.embed_flat("embedding", width, pooled), x.dense]


def histories(x: nn.Inputs, default: int) -> Iterator[tuple[str, History, nn.Tensor]]:
    """Each with its name, and its target as [rows, 1, width]."""
    for slot in x.slots:
        if (target := slot.target) is None:
            continue
        width, wanted = x.width(slot.name, default), x.width(target, default)
        if width != wanted:
            raise ModelError(
                f"the history {slot.name} is {width} wide and its target {target} {wanted}; give"
                " them one `table`, or one embedding_dim"
            )
        history = x.sequence("embedding", width, slot.name)
        yield slot.name, history, x.embed("embedding", width, [target])
