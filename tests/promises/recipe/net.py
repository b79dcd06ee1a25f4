"""A small model that holds every kind of op."""

from slotrain import nn


def net(x, width=2):
    e = x.embed("e", width, ["city", "item", "tags", "band"])
    seen = x.sequence("e", width, "seen")
    dense = nn.batch_norm(x.dense)
    pooled = (seen.vectors * nn.softmax(seen.mask)[..., None]).sum(axis=1)
    hidden = nn.fc(nn.concat(e.max(axis=1), pooled, dense, nn.dot_interaction(e)), 4, "relu")
    logits = nn.fc(nn.dropout(nn.tanh(hidden), 0.1), 4)
    click, size = logits[:, :1] + nn.fm(e) + x.embed("w", 1, ["hour"]).flatten(), logits[:, 1:]
    loss = nn.logistic_loss(click, x["click"], x.row_weights)
    loss += nn.softmax_cross_entropy(size, x["size"])
    loss += (nn.shuffle_batch(hidden) * hidden).sum() / 600
    return nn.Output(loss, {"click": click, "size": size})
