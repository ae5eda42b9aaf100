# Train a model on the token distribution of a teacher that has the same tokenizer, over text or chats.
#
#   composer train.py yamls/distill.yaml model.pretrained_model_name_or_path=STUDENT distill.teacher=TEACHER

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M

distill:
  teacher: HuggingFaceTB/SmolLM2-360M
  weight: 1.0  # the teacher's share of the loss; the data has the rest
  temperature: 1.0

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
  name: cosine_with_warmup
  t_warmup: 0.05dur
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

fsdp_config:
  sharding_strategy: FULL_SHARD
  state_dict_type: sharded

run_name: distill
save_folder: runs/${run_name}
save_interval: auto
save_num_checkpoints_to_keep: 2
