"""A model in open formats: ONNX, Parquet and a manifest."""
