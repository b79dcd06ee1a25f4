"""The compiled tables. Sizes and types are checked by the callers, never here."""
