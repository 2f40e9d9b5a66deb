version: 1
seed: 0
device: auto
precision: auto
model:
  path: models/llama
  lora_rank: 1
  lora_alpha: 16.0
  lora_targets:
  - v_proj
  lora_adapter: null
  int8: false
  int4: false
  max_length: null
  share_prefixes: true
  export_dtype: float32
data:
  train_files:
  - builtin:arithmetic/train
  generator: null
  train_weights: []
  batch_size: 2
  max_prompt_length: 512
  max_response_length: 6
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
  train_max_samples: null
  prompt_key: prompt
  answer_key: null
  reward_fn_key: data_source
  ignore_responses: false
  system_prompt: null
  chat_template: null
  template_args: {}
rollout:
  "n": 3
  temperature: 1.0
  top_k: null
  top_p: 1.0
  ignore_eos: false
  stop: []
  lag: 1
  recompute_log_probs: false
  max_sequences: null
  speculate: auto
  cache_gb: 2.0
  dump_dir: null
reward:
  weights: {}
  timeout: 60.0
  max_failed: 0.5
  failure_score: null
plugins:
  reward:
  - regex:pattern=e
  shapers: []
  advantage: grpo:norm_adv_by_std_in_grpo=true,epsilon=1e-6
  policy_loss: vanilla:clip_ratio_low=0.2,clip_ratio_high=0.2,clip_ratio_c=3.0
  curriculum: replay:fraction=0.5,max_age=4
algorithm:
  kl_in_loss: false
  kl_in_reward: false
  importance: token
  importance_threshold: 2.0
  importance_normalize: false
  rejection: []
  bypass: false
  filter_groups:
    enable: false
actor:
  entropy_coeff: 0.0
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.01
  weight_decay: 0.01
  clip_grad: 1.0
  lr_schedule: constant
  lr_warmup_steps: null
  lr_warmup_ratio: 0.0
  mini_batch_size: 2
  epochs: 1
  shuffle: false
  loss_agg_mode: token-mean
  max_tokens: 1024
  micro_batch_size: null
  recompute: false
guard:
  max_nonfinite: 5
  rollback: false
  max_truncated: 0.5
  max_growth: 1.5
  critic_patience: 20
  max_size_ratio: 10.0
  min_sample_size: 0.7
checkpoint:
  every: null
  minutes: 30.0
  at_end: true
  keep: null
  best: null
trainer:
  epochs: null
  steps: 1
  logger:
  - console
  hang_timeout: 600
