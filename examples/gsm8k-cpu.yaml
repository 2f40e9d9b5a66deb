# GRPO on GSM8K with a model that two cores can train. It has been run only at a tiny size.
#
#   rlhf data gsm8k --out data/gsm8k
#   rlhf train examples/gsm8k-cpu.yaml --out runs/gsm8k-cpu val.dump_dir=runs/gsm8k-cpu/val
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  val_max_samples: 500
  batch_size: 8
  max_response_length: 256
rollout:
  n: 8
plugins:
  advantage: grpo
actor:
  lr: 1e-5
trainer:
  steps: 12
