"""Held-out loss after training a pruned model with AdamMini and with AdamW, each at three rates, and in bfloat16.

python -m benchmarks.optimizer_quality CUT_MODEL DATA WORK_FOLDER
"""

import sys

from benchmarks.common import run_recipe, show

RATES = (2.5e-5, 5e-5, 1e-4, 2e-4)  # AdamMini takes the lower three, and AdamW the upper three.


def main(model, data, work):
    def loss(name, rate, *overrides):
        settings = [f"model.pretrained_model_name_or_path={model}", f"data_local={data}", f"optimizer.lr={rate}"]
        settings += ["max_duration=40ba", "global_train_batch_size=2", "eval_interval=1dur", "fsdp_config=null"]
        return run_recipe("continue_pretrain", f"{work}/{name}-{rate}", *settings, *overrides)[0]

    adamw = [loss("adamw", rate, "optimizer.name=decoupled_adamw", "optimizer.weight_decay=0") for rate in RATES[1:]]
    ours = {rate: loss("adam_mini", rate)["trained"] for rate in RATES[:3]}
    best = min(ours, key=ours.get)
    bfloat16 = loss("bfloat16", best, "model.master_weights_dtype=bf16")["trained"]
    print(f"Before training: {adamw[0]['start']:.3f}")
    show(
        ["optimizer", *map(str, RATES)],
        ["AdamW", "-", *(result["trained"] for result in adamw)],
        ["AdamMini", *ours.values(), "-"],
        ["AdamMini, bfloat16", *(bfloat16 if rate == best else "-" for rate in RATES)],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
