"""Fill a transformers model in place, and compare its outputs with those of the usual loader.

Give it a model's folder, or else it fetches DistilGPT2.
"""

import sys

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gds_store as gs

if len(sys.argv) > 1:
    folder = sys.argv[1]
else:
    files = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
device = "cuda" if torch.cuda.is_available() else "cpu"

with torch.device(device):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
weights = model.state_dict()
# The file also holds attention masks, for which the model has no use.
gs.load(folder, select=list(weights), into=weights)

usual = AutoModelForCausalLM.from_pretrained(folder).to(device).eval()
tokenizer = AutoTokenizer.from_pretrained(folder)
prompt = tokenizer("The Eiffel Tower stands in the city of", return_tensors="pt").to(device)
with torch.no_grad():
    logits, usual_logits = model(**prompt).logits, usual(**prompt).logits
assert torch.equal(logits, usual_logits)
print(f"{len(weights)} tensors filled on {device}; the logits equal the usual loader's")
print("next word:", tokenizer.decode(logits[0, -1].argmax()))
