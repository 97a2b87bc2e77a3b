"""Reading MoE layers from safetensors checkpoints, without their models."""
