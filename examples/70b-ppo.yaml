# PPO with a critic of the same size, for a model shaped like Llama 3 70B, on 32 nodes of 8 GPUs with 80 GB.
# It has been checked with `rlhf plan`, but trained only at a tiny size. `model.path` holds only a config.json, so to
# train, give your own model and data:
#
#   rlhf plan examples/70b-ppo.yaml
#   srun rlhf train examples/70b-ppo.yaml model.path=MODEL data.train_files=FILE --out /shared/runs/70b-ppo
model:
  path: examples/shapes/70b
device: cuda
data:
  batch_size: 4096
  max_prompt_length: 512
  max_response_length: 2048
  filter_overlong_prompts: true
rollout:
  n: 1
plugins:
  advantage: gae
  kl: low_var_kl
  parallel: [tensor_parallel:size=8, fsdp]
algorithm:
  kl_in_loss: true
actor:
  lr: 1e-6
  mini_batch_size: 1024
critic:
  lr: 1e-5
checkpoint:
  every: 20
  keep: 2
trainer:
  nnodes: 32
  n_gpus_per_node: 8
  memory_gb: 80
