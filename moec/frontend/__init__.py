"""From what users write to a graph."""
