# The settings of verl's published PPO run, which takes Qwen2.5-0.5B-Instruct to 56.7% on GSM8K.
# That result is NOT reproduced here: the recipe is tested only at a tiny size.
#
#   rlhf data gsm8k --out data/gsm8k
#   rlhf train examples/gsm8k-verl.yaml --out runs/gsm8k-verl
seed: 42
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  batch_size: 256
  max_prompt_length: 512
  max_response_length: 512
  filter_overlong_prompts: true
plugins:
  reward: gsm8k:compare=string
  advantage: gae:gamma=1,lam=1
  reward_kl: kl
  reward_kl_control: fixed_kl:kl_coef=0.001
algorithm:
  kl_in_reward: true
actor:
  lr: 1e-6
  mini_batch_size: 64
  micro_batch_size: 4
  entropy_coeff: 0.001
  recompute: auto
critic:
  lr: 1e-5
val:
  every: 10
checkpoint:
  every: 50
trainer:
  epochs: 15
