# Teaches SmolLM2-135M to find who a statement is about, among several. It needs `pip install reasoning-gym`.
#   rlhf train examples/agents/reasoning-gym.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
environment:
  id: reasoning-gym:needle_haystack
  args: {min_num_statements: 4, max_num_statements: 6}
data:
  system_prompt: Reply with one word.
  batch_size: 8
  max_prompt_length: 160
  max_response_length: 6
rollout:
  n: 8
plugins:
  advantage: grpo
  # Hardly any of the first replies is just a name. This teaches the model to be brief, after which some are.
  shapers: [truncation_penalty]
actor:
  lr: 2.0e-5
trainer:
  steps: 60
guard:
  # At first the model answers in whole sentences, which are cut off.
  max_truncated: 1
