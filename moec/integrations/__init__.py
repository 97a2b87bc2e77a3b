"""moec inside other libraries."""
