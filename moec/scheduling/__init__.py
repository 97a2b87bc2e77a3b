"""Choosing a schedule without running anything: stored records first, and the cost model otherwise."""
