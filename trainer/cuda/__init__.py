"""The GPU back end: a CUDA kernel for each of a plan's, and the worker that runs them."""
