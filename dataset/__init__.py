"""Files to batches."""

# Imported by its bare name, it would cache kernels that no other process can load.
if __name__ != "slotrain.dataset":
    raise ImportError("import this package as slotrain.dataset")
