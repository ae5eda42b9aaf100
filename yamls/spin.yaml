# Self-play fine-tuning: each round, the model learns to prefer the real answers to its own.
#
#   composer train.py yamls/spin.yaml model.pretrained_model_name_or_path=MODEL data_local=FILE spin.prompts=null
#
# The budget suits two CPU cores. The published settings are in docs/finetuning.md.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

spin:
  rounds: 2
  prompts: 48  # for each round; null is all of them
  max_new_tokens: 64
  beta: 0.1
  loss: sigmoid
  supervised_weight: 0.0
  mix_previous: false

data_local: null  # a fine-tuning file, or ready pairs; null is questions and answers made from Python's docstrings
max_seq_len: 512

max_duration: auto  # an epoch of each round; or a time for all of them, such as 8h
global_train_batch_size: 4  # pairs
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

run_name: spin
save_folder: runs/${run_name}
save_interval: 100ba
save_num_checkpoints_to_keep: 1
