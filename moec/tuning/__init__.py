"""Choosing schedules: the search space, the cost model, measurement and the store."""
