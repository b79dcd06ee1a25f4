"""Batches to a model."""

# Imported by its bare name, it would cache kernels that no other process can load.
if __name__ != "slotrain.trainer":
    raise ImportError("import this package as slotrain.trainer")
