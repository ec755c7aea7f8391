"""Compiling for the CPU: the SIMD tracer, the cache of compiled code, and its threads."""
