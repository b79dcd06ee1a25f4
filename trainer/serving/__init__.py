"""A saved model in use: scoring, export, inspection and explanation."""
