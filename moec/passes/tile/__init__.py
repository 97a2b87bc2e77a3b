"""From kernels to tile programs, and the passes over those that suit any back end."""
