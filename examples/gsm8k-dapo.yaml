# DAPO (Yu et al. 2025): a higher upper clip range, dynamic sampling that replaces groups whose rewards are all equal, a
# penalty for overlong responses, and no KL term. It is tested only at a tiny size.
#
#   rlhf data gsm8k --out data/gsm8k
#   rlhf train examples/gsm8k-dapo.yaml --out runs/gsm8k-dapo
model:
  path: Qwen/Qwen3-1.7B
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  batch_size: 256
  max_response_length: 2048
  truncation: left
  template_args: {enable_thinking: false}
rollout:
  n: 16
plugins:
  advantage: grpo
  policy_loss: vanilla:clip_ratio_low=0.2,clip_ratio_high=0.28,clip_ratio_c=10.0
  shapers: ["length_penalty:overlong_len=512,penalty_factor=1.0"]
algorithm:
  filter_groups: {enable: true, metric: acc}
actor:
  lr: 1e-6
  lr_warmup_steps: 10
  weight_decay: 0.1
  mini_batch_size: 32
  recompute: auto
guard:
  target_kl: 0.1
  rollback: true
val:
  every: 10
  n: 4
  temperature: 1.0
  top_p: 0.7
checkpoint:
  every: 25
  keep: 2
trainer:
  steps: 200
