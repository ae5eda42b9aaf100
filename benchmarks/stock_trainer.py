"""What people train with otherwise. Each takes batches of examples, and returns when each step ended, and the model."""

import importlib.util
import time

import torch
import torch.nn.functional as F
import transformers

from benchmarks.common import wait_for_gpu
from composer_ext import stack
from composer_ext.config.schema import Adapters
from composer_ext.data.batching.microbatches import collate
from composer_ext.models import hub

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TRL = all(map(importlib.util.find_spec, ("trl", "datasets")))
TRAINER = "TRL's SFTTrainer" if HAS_TRL else "Hugging Face's Trainer"


def trainer(name, batches, work, rate, bf16, lora, at_once, **settings):
    """TRL's, or else the one that it is built on. It takes `at_once` examples in a microbatch."""
    import peft

    stack.import_bitsandbytes()
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            wait_for_gpu()
            ends.append(time.perf_counter())

    rows = [
        {
            "input_ids": each.ids.tolist(),
            "labels": torch.from_numpy(each.ids).where(torch.from_numpy(each.is_answer), -100).tolist(),
        }
        for batch in batches
        for each in sorted(batch, key=lambda each: len(each.ids))  # Which spares it most padding.
    ]
    model, tokenizer = hub.load_model(name).float(), transformers.AutoTokenizer.from_pretrained(name)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(**Adapters().model_dump()))
    settings |= {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": len(batches[0]) // at_once}
    settings |= {"learning_rate": rate, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "bf16": bf16}
    settings |= {"output_dir": work, "max_steps": len(batches), "save_strategy": "no", "report_to": "none"}
    settings |= {"use_cpu": DEVICE == "cpu", "gradient_checkpointing": False, "disable_tqdm": True}
    if HAS_TRL:
        import datasets
        import trl

        arguments = trl.SFTConfig(**settings, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
        stock = trl.SFTTrainer(
            model, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
        )
    else:
        tokenizer.pad_token = tokenizer.eos_token
        padding = transformers.DataCollatorForSeq2Seq(tokenizer)
        stock = transformers.Trainer(model, transformers.TrainingArguments(**settings), padding, rows)
    stock._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)  # noqa: SLF001
    stock.add_callback(Clock())
    stock.remove_callback(transformers.PrinterCallback)
    stock.train()
    return ends, model


def two_models(name, batches, teacher_name, rate, bf16, at_once):
    """Distillation as a plain loop."""
    student = hub.load_model(name).to(DEVICE, torch.float32).train()
    teacher = hub.load_model(teacher_name).to(DEVICE, torch.bfloat16 if bf16 else torch.float32)
    optimizer = torch.optim.AdamW(student.parameters(), rate, (0.9, 0.95), weight_decay=0, fused=True)
    ends = []
    for examples in batches:
        examples, tokens = (
            sorted(examples, key=lambda each: len(each.ids)),
            sum(each.is_answer.sum() for each in examples),
        )
        for first in range(0, len(examples), at_once):
            batch = collate([[each] for each in examples[first : first + at_once]])
            ids, rows = batch["input_ids"].to(DEVICE), batch["predicting"].to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
                with torch.no_grad():
                    taught = teacher(ids, use_cache=False).logits.flatten(0, 1)[rows].float().log_softmax(-1)
                learned = student(ids, use_cache=False).logits.flatten(0, 1)[rows].float().log_softmax(-1)
            (F.kl_div(learned, taught, reduction="sum", log_target=True) / tokens).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        wait_for_gpu()
        ends.append(time.perf_counter())
    return ends, student
