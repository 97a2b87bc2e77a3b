"""The three levels of IR (graph, kernel, tile) and the scalar expressions that they share."""
