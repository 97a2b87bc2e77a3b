"""Fusion: which values of a graph reach memory, which are computed together, and what each kernel then is."""
