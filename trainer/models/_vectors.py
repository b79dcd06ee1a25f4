"""The embeddings of the models that multiply one slot's vector with another's."""

from slotrain.trainer import nn
from slotrain.trainer.ops.tensor import ModelError


def vectors_of_one_width(x: nn.Inputs, width: int, slots: list[str] | None = None) -> nn.Tensor:
    for slot in x.slots:
        if slot.embedding_dim not in (None, width):
            raise ModelError(
                f"slot {slot.name} has an embedding_dim of {slot.embedding_dim}, but this model"
                f" multiplies the slots' vectors with each other, so all must be {width} wide;"
                " models such as dnn, dcn_v2, final_mlp and din take a width for each slot"
            )
    return x.embed("embedding", width, slots)
