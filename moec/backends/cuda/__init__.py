"""What NVIDIA GPUs need, whichever compiler builds the kernel: launches, the driver, TMA and the audit."""
