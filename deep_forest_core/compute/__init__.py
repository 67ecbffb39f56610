"""Compilation, SIMD, threading and memory utilities for numerical kernels."""
