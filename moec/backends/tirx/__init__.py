"""Writing TVM's TIRx, for the CPU and for Hopper."""
