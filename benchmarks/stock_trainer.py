"""The Hugging Face Trainer with its defaults, for finetune_speed: WORK LENGTH STEPS."""

import json
import sys
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    work, length, steps, ends = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), []
    for record in map(json.loads, (work / "long.jsonl").read_text().splitlines()):
        turns = [{"role": "user", "content": record["prompt"]}, {"role": "assistant", "content": record["chosen"]}]
        ids = tokenizer.apply_chat_template(turns)[:length]
        prompt = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    settings = TrainingArguments(
        work / "stock", max_steps=steps, per_device_train_batch_size=2, save_strategy="no", report_to="none"
    )
    Trainer(AutoModelForCausalLM.from_pretrained(MODEL), settings, train_dataset=rows, callbacks=[Clock()]).train()
    (work / "steps.json").write_text(json.dumps(ends))
