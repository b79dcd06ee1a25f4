"""Two towers for retrieval (Yi et al. 2019), which learn from clicks alone by in-batch softmax."""

import logging
from collections.abc import Sequence
from typing import Annotated, TypeAlias

from pydantic import Field

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Rate, Size, Sizes

log = logging.getLogger(__name__)

_Slots: TypeAlias = Annotated[Sequence[str | int], Field(min_length=1)]
#: Keeps the gradient of a tiny vector finite.
_EPSILON = 1e-12


def two_tower(
    x: nn.Inputs,
    user: _Slots = ("user",),
    item: _Slots = ("item",),
    embedding_dim: Size = 32,
    hidden: Sizes = (),
    vector_dim: Size = 32,
    temperature: Annotated[float, Field(ge=0.01)] = 0.1,
    log_q: bool = True,
    batch_norm: bool = False,
    dropout: Rate = 0.0,
) -> nn.Output:
    user_slots, item_slots = list(map(str, user)), list(map(str, item))
    dense = [slot.name for slot in x.slots if slot.kind == "dense"]

    def tower(slots: Sequence[str]) -> nn.Tensor:
        keyed = x.embed_flat("embedding", embedding_dim, [s for s in slots if s not in dense])
        features = nn.concat(keyed, *(x[s].flatten() for s in slots if s in dense))
        vector = nn.fc(nn.mlp(features, hidden, batch_norm=batch_norm, dropout=dropout), vector_dim)
        squares = (vector**2).sum(axis=1, keepdims=True)
        # A row without keys starts as zeros. Divided by the epsilon, its gradient would be huge.
        return vector / nn.sqrt(squares + _EPSILON + (squares == 0))

    users = (tower(user_slots) / temperature).named("user_vector")
    items = tower(item_slots).named("item_vector")
    inputs = [slot.name for slot in x.slots if slot.holds_keys] + dense
    if idle := [name for name in inputs if name not in user_slots + item_slots]:
        log.warning("neither model.user nor model.item lists %s", ", ".join(idle))
    loss = nn.in_batch_softmax(x, users, items, item_slots[0], log_q=log_q)
    return nn.Output(loss, {next(iter(x.labels)): (users * items).sum(axis=1)})
