"""Keys to rows: sharded tables, embedded or behind gRPC."""

# Imported by its bare name, it would cache kernels that no other process can load.
if __name__ != "slotrain.pserver":
    raise ImportError("import this package as slotrain.pserver")
