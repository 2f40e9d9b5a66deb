# Offline PPO on the demo's task, from the base model's own stored samples. It takes minutes on a CPU.
#
#   rlhf rollout data.train_max_samples=80 --out samples.parquet
#   rlhf train examples/offline-ppo.yaml --out runs/offline
#   rlhf eval runs/offline
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: [samples.parquet]
  val_files: ["builtin:arithmetic/test"]
  batch_size: 64
  max_response_length: 16
plugins:
  advantage: gae
  kl: low_var_kl
algorithm:
  kl_in_loss: true
actor:
  lr: 2e-5
  mini_batch_size: 32
guard:
  target_kl: 0.1
  rollback: true
  max_kl: 3    # this KL is measured on the stored responses, which the policy is meant to move away from
val:
  every: 5
trainer:
  epochs: 2
