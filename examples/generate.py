"""Generate text with Granite 3.1 1B, with its MoE layers on moec's kernels."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moec

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device)

report = moec.patch(model)
print(f"Patched {len(report)} layers, such as {report[0]}")

chat = [{"role": "user", "content": "Why do mixture-of-experts models need a router? Answer in two sentences."}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
output = model.generate(**inputs, max_new_tokens=80, do_sample=False)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
