# The stable PPO recipe, at full size: it needs far more than a laptop. It is tested only at a tiny size.
#
#   rlhf data gsm8k --out data/gsm8k
#   rlhf train examples/gsm8k-ppo.yaml --out runs/gsm8k-ppo
#
# To train on stored trajectories, add data.train_files=FILE.
seed: 42
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  batch_size: 1024
  max_prompt_length: 512
  max_response_length: 512
  filter_overlong_prompts: true
plugins:
  advantage: gae:gamma=1,lam=1
  policy_loss: vanilla:clip_ratio_low=0.2,clip_ratio_high=0.2,clip_ratio_c=3.0
  kl: low_var_kl
  kl_control: fixed_kl:kl_coef=0.001    # or: scheduled_kl
  # shapers: [length_penalty, repetition_penalty]
algorithm:
  kl_in_loss: true
  importance: token
  importance_threshold: 2.0
actor:
  lr: 1e-6
  clip_grad: 1.0
  mini_batch_size: 256
  epochs: 4
  recompute: auto
critic:
  lr: 1e-5
  warmup: 3
guard:
  target_kl: 0.1
  rollback: true
val:
  every: 10
checkpoint:
  every: 10
  keep: 2
trainer:
  epochs: 15
