# Sheared-LLaMA's pruning stage for its 1.3B shape (Xia et al., arXiv 2310.06694). docs/recipes.md maps the keys.
#
#   composer train.py yamls/sheared_llama_1.3b.yaml data_local=FOLDER

model:
  pretrained_model_name_or_path: meta-llama/Llama-2-7b-hf

prune:
  method: shear
  target:
    hidden_size: 2048
    num_attention_heads: 16
    num_key_value_heads: 16
    num_hidden_layers: 24
    intermediate_size: 5504
  shear:
    start: published

data_local: ???
mixture:
  dynamic: true
  reference_models: [meta-llama/Llama-2-7b-hf, meta-llama/Llama-2-13b-hf, meta-llama/Llama-2-70b-hf]
max_seq_len: 4096

max_duration: 3200ba
global_train_batch_size: 32
device_train_microbatch_size: 1

optimizer: {name: decoupled_adamw, lr: 1.0e-4, betas: [0.9, 0.95], weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 0.1dur, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
fsdp_config: {sharding_strategy: FULL_SHARD, state_dict_type: sharded, activation_checkpointing: true}

eval_interval: 50ba
eval_sequences: 64
device_eval_batch_size: 1

run_name: sheared_llama_1.3b
save_folder: runs/${run_name}
save_interval: 200ba
save_num_checkpoints_to_keep: 2
