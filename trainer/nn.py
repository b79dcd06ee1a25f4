"""What a model function is written with."""

from slotrain.trainer.graph.heads import Output, squared_error
from slotrain.trainer.graph.inputs import Inputs
from slotrain.trainer.graph.layers import attention, cross, linear, mlp
from slotrain.trainer.graph.ops.batch_norm import batch_norm
from slotrain.trainer.graph.ops.binary import where
from slotrain.trainer.graph.ops.columns import concat
from slotrain.trainer.graph.ops.dot_interaction import dot_interaction
from slotrain.trainer.graph.ops.dropout import dropout
from slotrain.trainer.graph.ops.fc import fc
from slotrain.trainer.graph.ops.fm import fm
from slotrain.trainer.graph.ops.logistic_loss import logistic_loss
from slotrain.trainer.graph.ops.parameter import parameter
from slotrain.trainer.graph.ops.shuffle_batch import shuffle_batch
from slotrain.trainer.graph.ops.softmax import softmax, softmax_cross_entropy
from slotrain.trainer.graph.ops.unary import exp, log, relu, sigmoid, sqrt, tanh
from slotrain.trainer.graph.tensor import Tensor

__all__ = [
    "Inputs",
    "Output",
    "Tensor",
    "attention",
    "batch_norm",
    "concat",
    "cross",
    "dot_interaction",
    "dropout",
    "exp",
    "fc",
    "fm",
    "linear",
    "log",
    "logistic_loss",
    "mlp",
    "parameter",
    "relu",
    "shuffle_batch",
    "sigmoid",
    "softmax",
    "softmax_cross_entropy",
    "sqrt",
    "squared_error",
    "tanh",
    "where",
]
