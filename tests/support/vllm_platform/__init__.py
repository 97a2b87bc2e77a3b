"""Lets vLLM's official CUDA wheel run with no GPU. It needs TRITON_INTERPRET=1, for the model runner's own kernels."""


def name():
    return "tests.support.vllm_platform.torch_cpu.TorchCpuPlatform"
