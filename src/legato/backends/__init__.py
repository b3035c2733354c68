"""Runners of a Program: the CUDA kernel, its CPU emulation, and torch."""
