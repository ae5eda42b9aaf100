# Train a model to prefer the chosen answer of each pair to the rejected one.
#
#   composer train.py yamls/dpo.yaml model.pretrained_model_name_or_path=MODEL data_local=FILE
#
# Add memory.budget=auto to fit the device, and model.peft_config.r=16 optimizer.lr=2e-5 to train LoRA adapters.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dpo:
  beta: 0.1  # higher keeps the model closer to its start
  loss: sigmoid  # or hinge
  supervised_weight: 0.0  # adds the chosen answers' cross-entropy

data_local: null  # a file or folder of pairs; null is right and wrong answers made from Python's docstrings
max_seq_len: auto

max_duration: auto  # or a time such as 8h, or 100ba, or 2ep
global_train_batch_size: 16  # pairs
device_train_microbatch_size: auto
precision: auto
seed: 17

memory:
  budget: null  # auto, or a size such as 24GiB
  offload: none  # or cpu, disk
  activation_checkpointing: false

optimizer:
  name: adam_mini
  lr: 2.0e-6

scheduler:
  name: linear_decay_with_warmup
  t_warmup: 0.1dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

fsdp_config: null  # fsdp_config.sharding_strategy=FULL_SHARD shards the model over the ranks

eval_sequences: 32

run_name: dpo
save_folder: runs/${run_name}
save_interval: 100ba
save_num_checkpoints_to_keep: 1
