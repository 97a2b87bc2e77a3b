"""Finding the fastest schedule by measurement."""
