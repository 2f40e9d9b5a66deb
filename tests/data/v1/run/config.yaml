version: 1
seed: 0
model:
  path: models/llama
  lora_rank: 1
  lora_alpha: 16.0
  lora_targets:
  - v_proj
  share_prefixes: true
  export_dtype: float32
reference:
  path: null
data:
  train_files:
  - builtin:arithmetic/train
  val_files:
  - builtin:arithmetic/test
  batch_size: 4
  max_prompt_length: 512
  max_response_length: 8
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
  train_max_samples: null
  val_max_samples: 2
  prompt_key: prompt
  reward_fn_key: data_source
  template_args: {}
rollout:
  "n": 3
  temperature: 1.0
  top_k: null
  top_p: 1.0
  ignore_eos: false
  recompute_log_probs: false
  max_sequences: 128
  cache_gb: 2.0
  dump_dir: null
val:
  every: 1
  before_train: true
  "n": 1
  temperature: 1.0
  top_k: null
  top_p: 1.0
  show: 0
  dump_dir: null
reward:
  weights: {}
  timeout: 60.0
  max_failed: 0.5
plugins:
  reward:
  - regex:pattern=e
  shapers: []
  advantage: gae:gamma=1.0,lam=1.0
  policy_loss: vanilla:clip_ratio_low=0.2,clip_ratio_high=0.2,clip_ratio_c=3.0
  kl: low_var_kl
  kl_control: adaptive_kl:kl_coef=0.001,target_kl=0.1,horizon=20
algorithm:
  kl_in_loss: true
  kl_in_reward: false
  importance: "off"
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
  mini_batch_size: 4
  epochs: 1
  shuffle: false
  loss_agg_mode: token-mean
  max_tokens: 1024
  micro_batch_size: null
  recompute: false
critic:
  path: null
  cliprange_value: 0.5
  warmup: 0
  lora_rank: null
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
  mini_batch_size: 4
  epochs: 1
  shuffle: false
  loss_agg_mode: token-mean
  max_tokens: 1024
  micro_batch_size: null
  recompute: false
guard:
  max_nonfinite: 5
  rollback: true
  max_kl: 1.5
  min_entropy_ratio: 0.05
  rollback_kl_coef: 0.05
  rollback_lr_factor: 0.25
  rollback_ramp: 5
  max_rollbacks: 3
  max_truncated: 0.5
  max_growth: 1.5
  critic_patience: 20
  max_size_ratio: 10.0
  min_sample_size: 0.7
checkpoint:
  every: null
  at_end: true
  keep: 1
  best: core
trainer:
  epochs: 30
  steps: 2
