"""Fine-tunes every expert of Granite 3.1 1B with LoRA, while the experts stay in INT4. It needs `pip install peft`.

python examples/lora.py [--steps 8] [--tokens 128] [--plain]

--plain runs PEFT alone, on bf16 experts. The text is from Python's language reference.
"""

import resource
import time
from pydoc_data.topics import topics

import peft
import torch
import transformers
import typer

import moec

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main(steps: int = 8, tokens: int = 128, plain: bool = False) -> None:
    if plain:
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    else:
        model = moec.from_pretrained(GRANITE, weights="int4", dtype=torch.bfloat16)
    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[], target_parameters=targets)).train()
    optimiser = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=3e-4, fused=True)

    text = " ".join(topics["assignment"].split())
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt").input_ids[:, :tokens]
    for step in range(1, steps + 1):
        start, used = time.perf_counter(), time.process_time()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - used
        print(f"step {step}: loss {loss.item():.3f}, {seconds:.1f} s, {cpu_seconds:.1f} s of CPU time", flush=True)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
