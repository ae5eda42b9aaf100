"""The Hugging Face Trainer with its defaults, for finetune_speed: EXAMPLES LENGTH STEPS."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def step_ends(model, examples, length, steps, **settings):
    """Train float32 weights on a `shapes.long_examples_file`, and return when each step ended."""
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for record in map(json.loads, examples.read_text().splitlines()):
        turns = [{"role": "user", "content": record["prompt"]}, {"role": "assistant", "content": record["chosen"]}]
        ids = tokenizer.apply_chat_template(turns, return_dict=False)[:length]
        prompt = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    arguments = TrainingArguments(
        examples.with_name("stock"),
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    weights = AutoModelForCausalLM.from_pretrained(model).float()
    Trainer(weights, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return ends


if __name__ == "__main__":
    examples = Path(sys.argv[1])
    ends = step_ends(MODEL, examples, int(sys.argv[2]), int(sys.argv[3]), per_device_train_batch_size=2)
    examples.with_name("steps.json").write_text(json.dumps(ends))
