"""Each model family's generated kernels, against transformers' own block."""

import pytest
import torch

from moec.ir.schedule import FAMILIES
from tests.support import families
from tests.support.machines import TOKENS, assert_close, sample_on_cpu

DTYPES = (torch.float32, torch.bfloat16, torch.float32, torch.float16)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_kernels_match_the_block(machine, name):
    # The models take the schedule families and the dtypes in turn.
    position = families.FAMILIES.index(name)
    sample_on_cpu(machine, position not in (0, 5, 7))  # each schedule family and dtype
    family, dtype = FAMILIES[position % len(FAMILIES)], DTYPES[position % len(DTYPES)]
    case, generator = families.build(name), torch.Generator().manual_seed(position)
    x = torch.randn(TOKENS[family], families.HIDDEN, generator=generator).to(dtype).float()
    token_ids = torch.randint(families.VOCAB, (len(x),), generator=generator)
    if case.spec.router_input:  # the block derives that input itself, and would not round it
        dtype = torch.float32

    # The block computes in fp32, on the values that the kernels get. Conversion keeps transposed weights transposed.
    tensors = {"x": x, **case.weights, **case.inputs(x, token_ids)}
    for keyword, tensor in tensors.items():
        if tensor.is_floating_point() and keyword != "selection_bias":
            tensors[keyword] = tensor.copy_(tensor.to(dtype)).to(dtype)
    expected = case.run(x, token_ids)

    assert_close(machine.compile(case.spec, family, dtype)(**machine.move(tensors)).cpu(), expected)
