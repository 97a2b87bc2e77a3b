"""Timing a layer beside its peers and the hardware's floor."""
