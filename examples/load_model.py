"""Load a transformers model from any URL, and compare its outputs with those of the usual loader.

Give it a model's folder, or else it reads DistilGPT2 straight from the Hugging Face Hub.
"""

import sys

import torch
from gds_store.adapters.transformers import from_pretrained
from transformers import AutoModelForCausalLM, AutoTokenizer

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
url = name if len(sys.argv) > 1 else f"hf://{name}"
device = "cuda" if torch.cuda.is_available() else "cpu"

model = from_pretrained(AutoModelForCausalLM, url, device=device)
tokenizer = from_pretrained(AutoTokenizer, url)

usual = AutoModelForCausalLM.from_pretrained(name).to(device)
prompt = tokenizer("The Eiffel Tower stands in the city of", return_tensors="pt").to(device)
with torch.no_grad():
    logits, usual_logits = model(**prompt).logits, usual(**prompt).logits
assert torch.equal(logits, usual_logits)
print(f"loaded on {device}; the logits equal the usual loader's")
print("next word:", tokenizer.decode(logits[0, -1].argmax()))
