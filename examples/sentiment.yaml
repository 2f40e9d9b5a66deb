# RLHF with a learned reward, in minutes on a CPU. GPT-2 learns to continue reviews positively, as judged by a sentiment
# classifier. The KL penalty in the reward keeps its text close to English.
#
#   rlhf train examples/sentiment.yaml --out runs/sentiment
model:
  path: distilbert/distilgpt2
data:
  train_files: ["builtin:reviews/train"]
  val_files: ["builtin:reviews/test"]
  batch_size: 32
  max_prompt_length: 32
  max_response_length: 20
rollout:
  ignore_eos: true
reward:
  model:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
plugins:
  advantage: gae:lam=0.95
  reward_kl_control: fixed_kl:kl_coef=0.1
algorithm:
  kl_in_reward: true
actor:
  lr: 2e-5
  mini_batch_size: 16
critic:
  lr: 2e-5
guard:
  target_kl: 0.1
  rollback: true
val:
  every: 10
  temperature: 1.0
  show: 6
trainer:
  steps: 30
