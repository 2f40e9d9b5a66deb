# GRPO on GSM8K, in under an hour on two CPU cores with bfloat16 instructions. docs/training.md has the result.
#
#   rlhf data gsm8k --out data/gsm8k
#   rlhf train examples/gsm8k-cpu.yaml --out runs/gsm8k-cpu val.dump_dir=runs/gsm8k-cpu/val
#   benches/gsm8k_accuracy.py runs/gsm8k-cpu/val/{0,12}.jsonl
precision: bfloat16
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  val_max_samples: 500
  batch_size: 8
  max_response_length: 256
  # Without this example, few responses use the `####` format, so most groups have equal rewards and no gradient.
  system_prompt: |-
    Solve the problem in a few short steps. End with a line that has "####" and the answer, as in this example.

    Problem: A shelf holds 4 boxes of 6 pens. Ana takes 5 pens. How many pens are left?
    Solution:
    The boxes hold 4 * 6 = 24 pens.
    After Ana takes 5, there are 24 - 5 = 19 pens.
    #### 19
rollout:
  n: 8
  temperature: 0.7
plugins:
  advantage: grpo
  reward: ["gsm8k:format_score=0.1"]
actor:
  lr: 5e-6
  mini_batch_size: 4
val:
  every: 12
trainer:
  steps: 12
