version: 1
seed: 0
model:
  path: models/llama
  lora_rank: 0
  share_prefixes: true
  export_dtype: float32
reference:
  path: null
data:
  train_files:
  - v1/trajectories.parquet
  val_files:
  - builtin:arithmetic/test
  batch_size: 8
  max_prompt_length: 512
  max_response_length: 8
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
  train_max_samples: null
  val_max_samples: null
  prompt_key: prompt
  reward_fn_key: data_source
  template_args: {}
rollout:
  temperature: 0.7
  ignore_eos: false
  max_sequences: 128
  cache_gb: 2.0
val:
  every: null
  before_train: true
  "n": 1
  temperature: 0.0
  show: 0
plugins:
  reward: null
  shapers:
  - length_penalty:per_token=auto,overlong_len=0,penalty_factor=1.0,max_resp_len=0
  advantage: gae:gamma=1.0,lam=1.0
  policy_loss: vanilla:clip_ratio_low=0.2,clip_ratio_high=0.2,clip_ratio_c=3.0
  kl: low_var_kl
  kl_control: fixed_kl:kl_coef=0.02
algorithm:
  kl_in_loss: true
  kl_in_reward: false
  importance: token
  importance_threshold: 2.0
actor:
  entropy_coeff: 0.0
  lr: 1.0e-6
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-8
  weight_decay: 0.01
  clip_grad: 1.0
  lr_schedule: constant
  lr_warmup_steps: null
  lr_warmup_ratio: 0.0
  mini_batch_size: 8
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
  lr: 0.00001
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-8
  weight_decay: 0.01
  clip_grad: 1.0
  lr_schedule: constant
  lr_warmup_steps: null
  lr_warmup_ratio: 0.0
  mini_batch_size: 8
  epochs: 1
  shuffle: false
  loss_agg_mode: token-mean
  max_tokens: 1024
  micro_batch_size: null
  recompute: false
trainer:
  epochs: 30
  steps: 1
