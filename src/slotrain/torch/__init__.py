"""slotrain's tables under any PyTorch network. Nothing else in slotrain imports PyTorch."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("slotrain.torch needs: pip install 'slotrain[torch]'", name="torch")

from slotrain.torch.embedding_bag import EmbeddingBag

__all__ = ["EmbeddingBag"]
