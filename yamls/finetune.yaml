# Fine-tune any Hugging Face causal model on conversations, or on prompts and responses.
#
#   composer train.py yamls/finetune.yaml model.pretrained_model_name_or_path=MODEL data_local=FILE
#
# Add memory.budget=auto to fit the device, and model.peft_config.r=16 to train LoRA adapters.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

finetune:
  packing: auto

data_local: null  # a file or folder; null is questions and answers made from Python's docstrings
max_seq_len: auto

max_duration: auto  # or a time such as 8h, or 100ba, or 2ep
global_train_batch_size: auto
device_train_microbatch_size: auto
precision: auto
seed: 17

memory:
  budget: null  # auto, or a size such as 24GiB
  offload: none  # or cpu, disk
  activation_checkpointing: false

optimizer:
  name: adam_mini
  lr: auto
  betas: [0.9, 0.95]

scheduler:
  name: linear_decay_with_warmup
  t_warmup: 0.05dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

fsdp_config: null  # fsdp_config.sharding_strategy=FULL_SHARD shards the model over the ranks

eval_sequences: 32

run_name: finetune
save_folder: runs/${run_name}
save_interval: auto
save_num_checkpoints_to_keep: 2
