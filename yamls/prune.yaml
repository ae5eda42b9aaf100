# Cut a model to a smaller shape, then recover it by distilling from the source.
#
#   composer train.py yamls/prune.yaml [key=value ...]

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M

prune:
  method: activation
  target:
    parameters: auto  # 68%, unless you add a size such as num_hidden_layers; or write 90M or 70%
    size: null  # or the bytes of the first export, such as 64MiB

distill:
  weight: auto  # the teacher's share of the loss: all on text, half on chats, none on many short answers
  hidden_weight: 2.0  # also match the teacher's last hidden states

data_local: null  # a file or folder; null is the built-in corpus
mixture:
  proportions: equal
max_seq_len: auto

max_duration: auto  # or a time such as 8h, or 100ba, or 2ep
global_train_batch_size: auto
device_train_microbatch_size: auto
precision: auto
seed: 17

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

export:
  formats: auto  # q4_0 if the model has a GGUF form; or a list, such as [q4_0, w4a16]

fsdp_config:
  sharding_strategy: FULL_SHARD
  state_dict_type: sharded

run_name: prune
save_folder: runs/${run_name}
save_interval: auto
save_num_checkpoints_to_keep: 2
