"""What a model function is written with."""

from slotrain.trainer.nn.heads import Output, squared_error
from slotrain.trainer.nn.inputs import Inputs
from slotrain.trainer.nn.layers import attention, cross, linear, mlp
from slotrain.trainer.nn.ranking import in_batch_softmax, pairwise_loss
from slotrain.trainer.ops.activation import gelu, silu
from slotrain.trainer.ops.batch_norm import batch_norm
from slotrain.trainer.ops.dot_interaction import dot_interaction
from slotrain.trainer.ops.dropout import dropout
from slotrain.trainer.ops.fc import fc
from slotrain.trainer.ops.fm import fm
from slotrain.trainer.ops.functions import (
    concat,
    exp,
    log,
    relu,
    sigmoid,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from slotrain.trainer.ops.layer_norm import layer_norm
from slotrain.trainer.ops.logistic_loss import logistic_loss
from slotrain.trainer.ops.parameter import parameter
from slotrain.trainer.ops.self_attention import self_attention
from slotrain.trainer.ops.shuffle_batch import shuffle_batch
from slotrain.trainer.ops.softmax import softmax, softmax_cross_entropy
from slotrain.trainer.ops.tensor import Tensor, constant, matmul
from slotrain.trainer.ops.transpose import transpose

__all__ = [
    "Inputs",
    "Output",
    "Tensor",
    "attention",
    "batch_norm",
    "concat",
    "constant",
    "cross",
    "dot_interaction",
    "dropout",
    "exp",
    "fc",
    "fm",
    "gelu",
    "in_batch_softmax",
    "layer_norm",
    "linear",
    "log",
    "logistic_loss",
    "matmul",
    "mlp",
    "pairwise_loss",
    "parameter",
    "relu",
    "self_attention",
    "shuffle_batch",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "sqrt",
    "squared_error",
    "stop_gradient",
    "tanh",
    "transpose",
    "where",
]
