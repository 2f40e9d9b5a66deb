# GRPO for a model shaped like Qwen3-30B-A3B, on 2 nodes of 8 GPUs with 80 GB.
# It has been checked with `rlhf plan`, but trained only at a tiny size. `model.path` holds only a config.json, so to
# train, give your own model and data:
#
#   rlhf plan examples/30b-moe-grpo.yaml
#   srun rlhf train examples/30b-moe-grpo.yaml model.path=MODEL data.train_files=FILE --out /shared/runs/30b-moe-grpo
model:
  path: examples/shapes/30b-moe
device: cuda
data:
  batch_size: 512
  max_prompt_length: 512
  max_response_length: 2048
  filter_overlong_prompts: true
rollout:
  n: 8
plugins:
  advantage: grpo
  kl: low_var_kl
  parallel: [expert_parallel:size=8, fsdp]
algorithm:
  kl_in_loss: true
actor:
  lr: 1e-6
  mini_batch_size: 128
checkpoint:
  every: 20
  keep: 2
trainer:
  nnodes: 2
  n_gpus_per_node: 8
  memory_gb: 80
