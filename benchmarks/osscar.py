"""Prune with fmchisel. This runs in an environment of its own:

pip install 'fmchisel[inference]==0.1.2' torch==2.7.0 transformers==4.51.3 pyarrow==21.0.0
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from fmchisel.pruning.osscar.base import OSSCARModifier
from fmchisel.pruning.osscar.utils.helpers import pack
from llmcompressor import oneshot
from transformers import AutoModelForCausalLM, AutoTokenizer

name, neurons, groups, dtype, scratch = sys.argv[1:]
neurons, groups = int(neurons), int(groups)
rows = torch.load(f"{scratch}/calibration.pt")
model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=dtype)
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>"),
    dataset=Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}),
    recipe=OSSCARModifier(num_drop_mlp_neuron=neurons, num_drop_attn_group=groups, update_iter_mlp=16),
    num_calibration_samples=len(rows),
    max_seq_length=rows.shape[1],
)
model.save_pretrained(f"{scratch}/masked", save_compressed=False)
pack(f"{scratch}/masked", neurons, groups, name)  # Replaces the masked model with the smaller one.

# The weights are dense, but this section would make transformers ask for compressed-tensors.
file = Path(scratch, "masked", "config.json")
config = json.loads(file.read_text())
config.pop("quantization_config", None)
file.write_text(json.dumps(config))
