"""What a model function is written with."""

from slotrain.trainer.graph.heads import Output
from slotrain.trainer.graph.inputs import Inputs
from slotrain.trainer.graph.ops.columns import concat
from slotrain.trainer.graph.ops.fc import fc
from slotrain.trainer.graph.ops.logistic_loss import logistic_loss
from slotrain.trainer.graph.ops.parameter import parameter
from slotrain.trainer.graph.tensor import Tensor

__all__ = ["Inputs", "Output", "Tensor", "concat", "fc", "logistic_loss", "parameter"]
