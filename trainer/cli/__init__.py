"""The `slotrain` command."""
