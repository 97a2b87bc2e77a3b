"""From torch code to a graph. The code runs once on meta tensors, and each operator that it calls is noted.

`tracer` follows the operators, by the rules in `elementwise`, `views` and `rules`. What it notes (`nodes`) cannot be a
graph yet: which dimensions are the same, and what each input is for, is known only at the end, when `build` runs.
"""
