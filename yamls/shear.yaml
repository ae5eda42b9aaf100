# Learn which units to keep while the weights train (Sheared-LLaMA), then cut.
#
#   composer train.py yamls/shear.yaml [key=value ...]
#
# Go on from the result with yamls/continue_pretrain.yaml. The method is meant for long runs; in a short one,
# yamls/prune.yaml gives the better model.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M

prune:
  method: shear
  target:
    parameters: auto  # 68%, unless you add a size such as num_hidden_layers; or write 90M or 70%
  shear:
    start: activation  # or published: all gates open
    lr: 0.1  # 1.0, as published, suits thousands of steps
    warmup: 0.2

distill: null

data_local: null  # a file or folder; null is the built-in corpus
mixture:
  proportions: equal
  dynamic: true
max_seq_len: auto

max_duration: auto  # or a time such as 8h, or 100ba, or 2ep
global_train_batch_size: auto
device_train_microbatch_size: auto
precision: auto
seed: 17

optimizer:
  name: adam_mini
  lr: 1.0e-4
  betas: [0.9, 0.95]

scheduler:
  name: cosine_with_warmup
  t_warmup: 0.1dur
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

fsdp_config:
  sharding_strategy: FULL_SHARD
  state_dict_type: sharded

eval_interval: 25ba

run_name: shear
save_folder: runs/${run_name}
save_interval: auto
save_num_checkpoints_to_keep: 2
