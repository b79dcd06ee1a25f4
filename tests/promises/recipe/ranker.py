"""A small model with the ops that net.py lacks."""

import numpy as np

from slotrain import nn


def ranker(x, width=4):
    e = x.embed("e", width, ["city", "item", "shelf", "city_item"])
    seen = x.sequence("e", width, "seen")
    attended = nn.layer_norm(nn.self_attention(seen.vectors, seen.mask, 2) + seen.vectors)
    mixed = (e @ nn.transpose(e)).flatten() * np.linspace(0.5, 1.5, 16)
    hidden = nn.fc(nn.concat(mixed, attended.flatten(), x.dense), width, "gelu")
    click = nn.fc(hidden + nn.stop_gradient(e[:, 0]), 1)
    loss = nn.logistic_loss(click, x["click"]) + nn.pairwise_loss(x, click, "city")
    loss += nn.in_batch_softmax(x, hidden, e[:, 1], "item", log_q=False)
    return nn.Output(loss, {"click": click})
