"""Tables in files: safetensors shards, and a manifest that is written last."""
