"""TVM for Hopper: tile programs as CUDA C, built by NVRTC or run by a model of the hardware."""
