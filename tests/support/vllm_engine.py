"""Runs checkpoints through vLLM, one after another: python -m tests.support.vllm_engine OUT OPTIONS FOLDER...

A process takes far longer to start than an engine does. With two ranks, each runs this same program.
"""

import gc
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

PROMPTS = [[(7 * position + 3) % 64 for position in range(19)], [5, 40, 22]]
OPTIONS = dict(
    dtype="bfloat16",
    max_model_len=32,
    max_num_seqs=2,
    max_num_batched_tokens=32,
    kv_cache_memory_bytes=2**24,
    enforce_eager=True,
    compilation_config={"custom_ops": ["none"]},
    kernel_config={"enable_jit_warmup": False},
)


def build_for_the_cpu(model, out, tokens):
    """As another environment would, which has TVM. .ci/vllm keeps that in a folder apart."""
    command = [sys.executable, "-m", "moec", "compile", model, "--vllm", "--target=cpu", f"--tokens={tokens}"]
    path = os.pathsep.join([os.environ["MOEC_TEST_TVM"], *sys.path])
    subprocess.run([*command, "--out", out], env=os.environ | {"PYTHONPATH": path}, check=True)


def described(arguments):
    """All that decides whether a bundle has a call's kernels."""
    from moec.ir.target import load_target
    from moec.runtime.call import kind_of

    kind = kind_of(*arguments, load_target("h100"))
    return [kind.definition, kind.entry, *map(str, kind.layouts)]


def around_the_op(layer):
    """The torch ops that one more call of a layer's method runs, whether vLLM gets moec's result, and its kind."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, given=(), named=None):
            result = op(*given, **named or {})
            if not op.is_view:
                seen.append((op.name(), result, given))
            return result

    seen, moe = [], layer.moe_config
    x, logits = torch.randn(3, moe.hidden_dim).bfloat16(), torch.randn(3, moe.num_experts).bfloat16()
    gates, ids = logits.float().topk(moe.experts_per_token)
    routing = gates, ids.int()
    with torch.inference_mode(), Recorder():
        monolithic = layer.quant_method.is_monolithic
        out = layer.forward_monolithic(x, logits) if monolithic else layer.forward_modular(x, *routing)
    _, results, arguments = seen[-1]
    return {"ops": [name for name, *_ in seen], "own result": out is results[0], "kind": described(arguments)}


def run(folder, options):
    from vllm import LLM, SamplingParams
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from moec.integrations.vllm import logger
    from moec.runtime.definition import Definition

    try:
        with patch.object(logger, "info", wraps=logger.info) as told:
            llm = LLM(folder, skip_tokenizer_init=True, **OPTIONS | options)
        wanted = SamplingParams(temperature=0, max_tokens=3, prompt_logprobs=0, logprobs=0)
        with patch.object(Definition, "plan", autospec=True, side_effect=Definition.plan) as plan:
            outputs = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], wanted, use_tqdm=False)
        found = {"late plans": plan.call_count, "tokens": [], "logprobs": []}
        found["log"] = [call.args[0] % call.args[1:] for call in told.call_args_list]
        for output in outputs:
            tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
            steps = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
            found["tokens"].append(tokens)
            found["logprobs"].append([step[token].logprob for step, token in zip(steps, tokens[1:], strict=True)])
        (layer,) = llm.apply_model(lambda model: next(one for one in model.modules() if isinstance(one, RoutedExperts)))
        found["held"] = [layer.local_num_experts, layer.intermediate_size_per_partition]
        found["cache key"] = llm.llm_engine.vllm_config.additional_config
        if hasattr(layer.quant_method, "service"):
            found |= around_the_op(layer)
        return found
    except Exception:
        return {"error": traceback.format_exc()}


def run_in_new_world(folder, options, store):
    """The ranks meet through a file, since torch's own store would listen on every interface."""
    import torch.distributed as dist
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=200), size, rank)
    # vLLM's many collections over all that it imports would take two thirds of the time. One will do.
    collect = gc.collect
    with patch.multiple(gc, collect=lambda *_: 0, freeze=lambda: None, unfreeze=lambda: None):
        found = run(folder, options)
        collect()  # the engine, which would otherwise take the next one's groups with it
    gc.freeze()
    destroy_model_parallel()
    destroy_distributed_environment()
    return found


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    out, options, *folders = sys.argv[1:]
    results = {
        Path(folder).name: run_in_new_world(folder, json.loads(options), Path(f"{out}.{number}"))
        for number, folder in enumerate(folders)
    }
    if os.environ["RANK"] == "0":
        Path(out).write_text(json.dumps(results))
