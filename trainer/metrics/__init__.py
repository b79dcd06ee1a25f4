"""Measures of a model, which merge across workers."""
