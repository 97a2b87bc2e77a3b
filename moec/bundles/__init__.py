"""Built kernels as files, which run with no compiler."""
