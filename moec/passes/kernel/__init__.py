"""From a graph to kernels in index notation, and their fusion."""
