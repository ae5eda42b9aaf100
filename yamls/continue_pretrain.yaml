# Continue pretraining a pruned folder, or any Hugging Face causal model.
#
#   composer train.py yamls/continue_pretrain.yaml model.pretrained_model_name_or_path=runs/prune/huggingface
#
# Add distill.teacher=MODEL to distil, and mixture.dynamic=true to favour the domains that lag that teacher.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M

distill: null

data_local: null  # a file or folder; null is the built-in corpus
mixture:
  proportions: equal
  dynamic: false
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

eval_interval: 20ba

run_name: continue_pretrain
save_folder: runs/${run_name}
save_interval: auto
save_num_checkpoints_to_keep: 2
