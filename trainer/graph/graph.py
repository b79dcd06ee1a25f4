"""The traced graph. It is plain data, so a saved model needs neither its source nor a pickle."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from slotrain.errors import InputError
from slotrain.trainer.graph.calls import Backward, Draft, Value


@dataclass(frozen=True)
class Op:
    """A subclass is a frozen dataclass. Its name and fields are saved with every model."""

    registry: ClassVar[dict[str, type["Op"]]] = {}

    def __init_subclass__(cls, saved: bool = True) -> None:
        """One that is not `saved` appears only in graphs that are rewritten for scoring."""
        if saved:
            Op.registry[cls.__name__] = cls

    def __str__(self) -> str:
        """The name by which a model function knows the op."""
        return re.sub("(?<=.)(?=[A-Z])", "_", type(self).__name__).lower()

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward | None:
        """Emit the calls that fill `out`, and return the op's gradient if it has one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[int, ...]
    #: Without the leading axis of rows, which a node has if it is `per_row`.
    shape: tuple[int, ...]
    per_row: bool


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    init: Literal["glorot", "uniform", "normal", "constant"]
    #: The bound, the deviation or the value; for glorot, a gain.
    scale: float
    #: False for statistics that an op keeps up itself.
    trained: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Table:
    """The rows of one embedding for one key space."""

    embedding: str
    key_space: str
    width: int

    @property
    def name(self) -> str:
        return f"{self.embedding}/{self.key_space}"


@dataclass
class Graph:
    """Nodes in an order in which they can run. A node is known by its index."""

    nodes: list[Node] = field(default_factory=list)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    loss: int | None = None
    #: By label, the model's raw output for it.
    logits: dict[str, int] = field(default_factory=dict)
    #: Tensors that a caller can fetch.
    names: dict[str, int] = field(default_factory=dict)

    def needed_for(self, outputs: Iterable[int]) -> list[int]:
        needed = set(outputs)
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].inputs)
        return sorted(needed)

    def to_json(self) -> dict[str, Any]:
        content = dataclasses.asdict(self)
        for saved, node in zip(content["nodes"], self.nodes, strict=True):
            # Defaults are left out, so that an op can gain a field and old runs still resume.
            saved["settings"] = {
                own.name: saved["op"][own.name]
                for own in dataclasses.fields(node.op)
                if saved["op"][own.name] != own.default
            }
            saved["op"] = type(node.op).__name__
        return content

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Graph":
        def node(op: str, settings: dict[str, Any], **rest: Any) -> Node:
            if op not in Op.registry:
                raise InputError(f"there is no op {op}")
            return Node(Op.registry[op](**_frozen(settings)), **_frozen(rest))

        return Graph(
            [node(**saved) for saved in content["nodes"]],
            {name: Parameter(**_frozen(saved)) for name, saved in content["parameters"].items()},
            [Table(**saved) for saved in content["tables"]],
            content["loss"],
            content["logits"],
            content["names"],
        )


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _frozen(item) for name, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
