# GRPO (Shao et al. 2024): no critic, and eight responses to each prompt. It is tested only at a tiny size.
#
#   rlhf data gsm8k --out data/gsm8k
#   rlhf train examples/gsm8k-grpo.yaml --out runs/gsm8k-grpo
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  batch_size: 128
  max_response_length: 1024
  filter_overlong_prompts: true
rollout:
  n: 8
plugins:
  advantage: grpo
  kl: low_var_kl
  kl_control: fixed_kl:kl_coef=0.001
algorithm:
  kl_in_loss: true
actor:
  lr: 1e-6
  mini_batch_size: 32
  recompute: auto
guard:
  target_kl: 0.1
  rollback: true
val:
  every: 5
checkpoint:
  every: 20
  keep: 2
trainer:
  epochs: 3
