"""A model's perplexity on real text, with its experts in bf16 and in each packed format.

    python bench/perplexity.py [--model ID] [--text FILE] [--tokens 2048] [--device cpu]

The default text is prose from Python's language reference, which every Python carries.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import moec

WINDOW = 512
FORMATS = "fp8,fp8_channel,fp8_tensor,mxfp4,nvfp4,int4,int4_64,int4_128,int4_zp,int4_64_zp,int4_128_zp"
TOPICS = ("objects", "execmodel", "exceptions", "import", "calls")


def reference_text() -> str:
    """Whole paragraphs on one line each, with no headings, grammar or code."""
    paragraphs = (part for name in TOPICS for part in topics[name].split("\n\n"))
    return "\n\n".join(" ".join(part.split()) for part in paragraphs if re.match(r"[A-Z].{40}", part))


@torch.no_grad()
def log_probabilities(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """Of each window's tokens from the second on."""
    logits = (model(window[None].to(model.device), use_cache=False).logits[0, :-1] for window in windows)
    return torch.cat([each.float().log_softmax(-1).cpu() for each in logits])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="an unquantised one")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--formats", default=FORMATS)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8") if options.text else reference_text()
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    if not WINDOW <= options.tokens <= len(ids):
        parser.error(f"--tokens must be from {WINDOW} to the text's {len(ids)}")
    windows = ids[: options.tokens // WINDOW * WINDOW].view(-1, WINDOW)
    cases = [(None, None), *((name, "model") for name in options.formats.split(","))]
    if options.device != "cpu":  # only a GPU has FP8 products
        cases += [(name, "fp8") for name, _ in cases[1:] if name.startswith("fp8")]

    print(f"{options.model}, {len(windows)} windows of {WINDOW} tokens, on {options.device}\n")
    print("| Experts | Their size, MB | Perplexity | KL divergence from bf16, nats | Same top token |")
    print("|---|---|---|---|---|")
    base = None
    for weights, activations in cases:
        model = moec.from_pretrained(
            options.model, weights=weights, activations=activations, dtype=torch.bfloat16, device_map=options.device
        )
        size = sum(tensor.nbytes for name, tensor in model.named_parameters() if ".experts." in name)
        found = log_probabilities(model, windows)
        del model
        base = found if base is None else base
        perplexity = (-found.gather(1, windows[:, 1:].reshape(-1, 1)).mean()).exp()
        divergence = (base.exp() * (base - found)).sum(1).mean()
        same = (base.argmax(1) == found.argmax(1)).float().mean()
        label = (weights or "bf16") + ", FP8 products" * (activations == "fp8")
        print(f"| {label} | {size / 1e6:.0f} | {perplexity:.2f} | {divergence:.4f} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
