//! The tables of verl's keys, as of verl 0.9.1. `A.` stands for `actor_rollout_ref.`, and `*` for any text.

/// Pairs of a verl key and the setting or switch that it sets. A key that is the same in verl and here is not listed.
pub const ALIASES: &[(&str, &str)] = &[
    ("data.seed", "seed"),
    ("data.train_batch_size", "data.batch_size"),
    ("data.apply_chat_template_kwargs", "data.template_args"),
    ("data.apply_chat_template_kwargs.*", "data.template_args.*"),
    ("data.tool_config_path", "verl.measured_tools"),
    ("data.function_tool_path", "verl.measured_tools"),
    ("A.model.path", "model.path"),
    ("A.model.lora_rank", "model.lora_rank"),
    ("A.model.lora_alpha", "model.lora_alpha"),
    ("A.model.target_modules", "model.lora_targets"),
    ("A.model.lora_adapter_path", "model.lora_adapter"),
    ("A.model.enable_gradient_checkpointing", "actor.recompute"),
    ("A.ref.model.path", "reference.path"),
    ("A.ref.fsdp_config.param_offload", "reference.param_offload"),
    ("distillation.enabled", "verl.distillation"),
    ("distillation.teacher_models.teacher_model.model_path", "teacher.path"),
    ("distillation.distillation_loss.loss_mode", "plugins.teacher_kl"),
    ("distillation.distillation_loss.distillation_loss_coef", "teacher.coef"),
    ("distillation.distillation_loss.use_task_rewards", "teacher.use_task_rewards"),
    ("distillation.distillation_loss.use_policy_gradient", "teacher.use_policy_gradient"),
    ("distillation.distillation_loss.loss_max_clamp", "teacher.max_clamp"),
    ("distillation.distillation_loss.policy_loss_mode", "plugins.teacher_loss"),
    ("distillation.distillation_loss.clip_ratio_low", "plugins.teacher_loss.clip_ratio_low"),
    ("distillation.distillation_loss.clip_ratio_high", "plugins.teacher_loss.clip_ratio_high"),
    ("A.rollout.gpu_memory_utilization", "rollout.gpu_memory_utilization"),
    ("A.nccl_timeout", "trainer.hang_timeout"),
    ("A.rollout.enforce_eager", "verl.eager"),
    ("A.rollout.n", "rollout.n"),
    ("A.rollout.temperature", "rollout.temperature"),
    ("A.rollout.top_k", "rollout.top_k"),
    ("A.rollout.top_p", "rollout.top_p"),
    ("A.rollout.ignore_eos", "rollout.ignore_eos"),
    ("A.rollout.calculate_log_probs", "rollout.recompute_log_probs"),
    ("A.rollout.multi_turn.enable", "verl.multi_turn"),
    ("A.rollout.multi_turn.tool_config_path", "tools.verl_config"),
    ("A.rollout.multi_turn.function_tool_path", "tools.verl_functions"),
    ("A.rollout.multi_turn.format", "tools.format"),
    ("A.rollout.multi_turn.max_assistant_turns", "rollout.max_turns"),
    ("A.rollout.multi_turn.max_user_turns", "verl.user_turns"),
    ("A.rollout.multi_turn.max_parallel_calls", "tools.max_parallel_calls"),
    ("A.rollout.multi_turn.max_tool_response_length", "tools.max_result_length"),
    ("A.rollout.multi_turn.tool_response_truncate_side", "tools.truncation"),
    ("A.rollout.agent.default_agent_loop", "tools.default_loop"),
    ("A.rollout.max_num_seqs", "rollout.max_sequences"),
    ("A.rollout.val_kwargs.n", "val.n"),
    ("A.rollout.val_kwargs.temperature", "val.temperature"),
    ("A.rollout.val_kwargs.top_k", "val.top_k"),
    ("A.rollout.val_kwargs.top_p", "val.top_p"),
    ("A.rollout.val_kwargs.do_sample", "verl.do_sample"),
    ("A.rollout.prompt_length", "verl.prompt_length"),
    ("A.rollout.response_length", "verl.response_length"),
    ("A.rollout.max_model_len", "verl.model_length"),
    ("A.rollout.engine_kwargs.vllm.max_model_len", "verl.engine_length"),
    ("A.rollout.engine_kwargs.sglang.context_length", "verl.engine_length"),
    ("model_engine", "verl.engine"),
    ("A.actor.entropy_coeff", "actor.entropy_coeff"),
    ("A.actor.use_kl_loss", "algorithm.kl_in_loss"),
    ("A.actor.kl_loss_type", "plugins.kl"),
    ("A.actor.kl_loss_coef", "plugins.kl_control.kl_coef"),
    ("A.actor.policy_loss.loss_mode", "plugins.policy_loss"),
    ("A.actor.policy_loss.*", "plugins.policy_loss.*"),
    ("A.actor.clip_ratio", "plugins.policy_loss.clip_ratio_low"),
    ("A.actor.clip_ratio", "plugins.policy_loss.clip_ratio_high"),
    ("A.actor.clip_ratio", "plugins.policy_loss.clip_ratio"),
    ("A.actor.clip_ratio_low", "plugins.policy_loss.clip_ratio_low"),
    ("A.actor.clip_ratio_high", "plugins.policy_loss.clip_ratio_high"),
    ("A.actor.clip_ratio_c", "plugins.policy_loss.clip_ratio_c"),
    ("A.actor.tau_pos", "plugins.policy_loss.tau_pos"),
    ("A.actor.tau_neg", "plugins.policy_loss.tau_neg"),
    ("algorithm.adv_estimator", "plugins.advantage"),
    ("algorithm.gamma", "plugins.advantage.gamma"),
    ("algorithm.lam", "plugins.advantage.lam"),
    ("algorithm.norm_adv_by_std_in_grpo", "plugins.advantage.norm_adv_by_std_in_grpo"),
    ("algorithm.gdpo_reward_keys", "plugins.advantage.gdpo_reward_keys"),
    ("algorithm.gdpo_reward_weights", "plugins.advantage.gdpo_reward_weights"),
    ("algorithm.use_kl_in_reward", "algorithm.kl_in_reward"),
    ("algorithm.kl_penalty", "plugins.reward_kl"),
    ("algorithm.kl_ctrl.type", "plugins.reward_kl_control"),
    ("algorithm.kl_ctrl.kl_coef", "plugins.reward_kl_control.kl_coef"),
    ("algorithm.kl_ctrl.target_kl", "plugins.reward_kl_control.target_kl"),
    ("algorithm.kl_ctrl.horizon", "plugins.reward_kl_control.horizon"),
    ("algorithm.rollout_correction.rollout_is", "algorithm.importance"),
    ("algorithm.rollout_correction.rollout_is_threshold", "algorithm.importance_threshold"),
    ("algorithm.rollout_correction.rollout_is_batch_normalize", "algorithm.importance_normalize"),
    ("algorithm.rollout_correction.rollout_rs", "algorithm.rejection"),
    ("algorithm.rollout_correction.rollout_rs_threshold", "algorithm.rejection_threshold"),
    ("algorithm.rollout_correction.bypass_mode", "algorithm.bypass"),
    ("algorithm.rollout_correction.loss_type", "algorithm.bypass_loss"),
    ("reward.custom_reward_function.path", "reward.function.path"),
    ("reward.custom_reward_function.name", "reward.function.name"),
    ("reward.custom_reward_function.reward_kwargs.*", "reward.function.kwargs.*"),
    ("custom_reward_function.path", "reward.function.path"),
    ("custom_reward_function.name", "reward.function.name"),
    ("custom_reward_function.reward_kwargs.*", "reward.function.kwargs.*"),
    ("reward.num_workers", "reward.workers"),
    ("reward_model.num_workers", "reward.workers"),
    ("reward.reward_model.model_path", "reward.model.path"),
    ("reward_model.model.path", "reward.model.path"),
    ("reward.reward_model.enable", "verl.reward_model"),
    ("reward_model.enable", "verl.reward_model"),
    ("reward.reward_manager.name", "verl.reward_manager"),
    ("reward_model.reward_manager", "verl.reward_manager"),
    ("reward.reward_kwargs.overlong_buffer_cfg.enable", "verl.overlong"),
    ("reward.reward_kwargs.overlong_buffer_cfg.len", "verl.overlong_len"),
    ("reward.reward_kwargs.overlong_buffer_cfg.penalty_factor", "verl.overlong_factor"),
    ("reward.reward_kwargs.max_resp_len", "verl.overlong_limit"),
    ("reward_model.reward_kwargs.overlong_buffer_cfg.enable", "verl.overlong"),
    ("reward_model.reward_kwargs.overlong_buffer_cfg.len", "verl.overlong_len"),
    ("reward_model.reward_kwargs.overlong_buffer_cfg.penalty_factor", "verl.overlong_factor"),
    ("reward_model.reward_kwargs.max_resp_len", "verl.overlong_limit"),
    ("A.actor.strategy", "verl.strategy"),
    ("A.actor.fsdp_config.fsdp_size", "verl.fsdp_size"),
    ("A.actor.fsdp_config.forward_prefetch", "verl.prefetch"),
    ("A.actor.ulysses_sequence_parallel_size", "verl.ulysses"),
    ("A.actor.fsdp_config.ulysses_sequence_parallel_size", "verl.ulysses"),
    ("A.rollout.tensor_model_parallel_size", "verl.tensor_parallel"),
    ("A.actor.fsdp_config.param_offload", "actor.param_offload"),
    ("A.actor.fsdp_config.optimizer_offload", "actor.optimizer_offload"),
    ("critic.fsdp.param_offload", "critic.param_offload"),
    ("critic.fsdp.optimizer_offload", "critic.optimizer_offload"),
    ("critic.model.fsdp_config.param_offload", "critic.param_offload"),
    ("critic.model.fsdp_config.optimizer_offload", "critic.optimizer_offload"),
    ("trainer.device", "verl.device"),
    ("trainer.nnodes", "verl.nodes"),
    ("trainer.n_gpus_per_node", "verl.ranks_per_node"),
    ("critic.enable", "verl.critic"),
    ("critic.model.path", "critic.path"),
    ("critic.model.lora_rank", "critic.lora_rank"),
    ("critic.model.enable_gradient_checkpointing", "critic.recompute"),
    ("trainer.critic_warmup", "critic.warmup"),
    ("trainer.total_epochs", "trainer.epochs"),
    ("trainer.total_training_steps", "trainer.steps"),
    ("trainer.test_freq", "val.every"),
    ("trainer.val_before_train", "val.before_train"),
    ("trainer.log_val_generations", "val.show"),
    ("trainer.val_only", "val.only"),
    ("trainer.validation_data_dir", "val.dump_dir"),
    ("trainer.rollout_data_dir", "rollout.dump_dir"),
    ("trainer.save_freq", "checkpoint.every"),
    ("trainer.max_actor_ckpt_to_keep", "verl.keep_actor"),
    ("trainer.max_critic_ckpt_to_keep", "verl.keep_critic"),
    ("trainer.remove_previous_ckpt_in_save", "verl.keep_one"),
    ("trainer.resume_mode", "verl.resume_mode"),
    ("trainer.resume_from_path", "verl.resume_from"),
    ("trainer.default_local_dir", "trainer.out"),
    ("trainer.project_name", "trainer.project"),
    ("trainer.experiment_name", "trainer.experiment"),
];

/// Pairs of a verl key under `A.actor.` or `critic.`, and the setting that it sets under `actor.` or `critic.` here.
pub const LEARNING: &[(&str, &str)] = &[
    ("optim.lr", "lr"),
    ("optim.betas", "betas"),
    ("optim.override_optimizer_config.eps", "eps"),
    ("optim.weight_decay", "weight_decay"),
    ("optim.clip_grad", "clip_grad"),
    ("grad_clip", "clip_grad"),
    ("optim.lr_scheduler_type", "lr_schedule"),
    ("optim.warmup_style", "lr_schedule"),
    ("optim.lr_warmup_steps", "lr_warmup_steps"),
    ("optim.lr_warmup_steps_ratio", "lr_warmup_ratio"),
    ("optim.min_lr_ratio", "min_lr_ratio"),
    ("optim.num_cycles", "lr_cycles"),
    ("optim.zero_indexed_step", "lr_from_step_zero"),
    ("ppo_mini_batch_size", "mini_batch_size"),
    ("ppo_epochs", "epochs"),
    ("shuffle", "shuffle"),
    ("loss_agg_mode", "loss_agg_mode"),
    ("loss_scale_factor", "loss_scale_factor"),
    ("ppo_max_token_len_per_gpu", "max_tokens"),
    ("ppo_micro_batch_size_per_gpu", "micro_batch_size"),
    ("ppo_micro_batch_size", "micro_batch_size"),
];

/// Keys that others override in any order: verl's deprecated ones, and `clip_ratio`, the default of both clip bounds.
pub const LOW_PRIORITY: &str = "A.actor.clip_ratio *.grad_clip *.optim.warmup_style *.ppo_micro_batch_size \
    custom_reward_function.* reward_model.* trainer.remove_previous_ckpt_in_save";

/// Features that rlhf lacks, and the keys that ask for them. A key is accepted when it is null or has the value after
/// its `=`, and `=*` accepts any value.
pub const UNSUPPORTED: &[(&str, &str)] = &[
    (
        "interactions or agent loops of one's own; see agent.path",
        "*.interaction_config_path A.rollout.agent.agent_loop_config_path",
    ),
    (
        "other optimizers",
        "*.optim.optimizer=AdamW *.optim.optimizer_impl=torch.optim *.optim.name=AdamW \
         *.optim.override_optimizer_config* *.override_optimizer_config.*offload*=* \
         *.override_optimizer_config.overlap_*=* *.use_precision_aware_optimizer=*",
    ),
    (
        "the other engines' own schedules",
        "*.optim.lr_decay_style=constant *.optim.lr_decay_steps *.optim.lr_warmup_init=0 *.optim.lr_start=0 \
         *.optim.lr_min=0 *.optim.lr_decay_ratio=1 *.optim.weight_decay_incr_style=constant",
    ),
    (
        "dropout, or other layers or starting weights through an engine's options",
        "*_config.*_dropout=0 *.mcore_kwargs.*_dropout=0 *.override_transformer_config.num_layers \
         *.mcore_kwargs.num_layers *.veomni.load_checkpoint_path",
    ),
    (
        "changing a model's config, tokenizer or template from outside its folder",
        "*.model.hf_config_path *.model.tokenizer_path data.tokenizer *.model.custom_chat_template \
         *.model.external_lib *.model.override_config.*_pdrop=0 *.model.override_config.*_dropout=0",
    ),
    ("images, videos or sound", "data.image_key=images data.video_key=videos data.audio_key=audios"),
    (
        "these LoRA options",
        "*.model.exclude_modules critic.model.lora_adapter_path *.model.lora.rank=0 *.model.lora.adapter_path \
         critic.model.lora_alpha=16 critic.model.target_modules=all-linear",
    ),
    (
        "quantisation and multi-token prediction",
        "*.qat.enable=false *.qat_implementation=none A.rollout.quantization *.model.mtp.enable=false",
    ),
    ("preference feedback", "algorithm.use_pf_ppo=false"),
    (
        "asynchronous, greedy, oversampled or replayed rollouts",
        "trainer.v1.trainer_mode=sync A.rollout.do_sample=true A.rollout.over_sample_rate=0 skip.*.enable=false",
    ),
    (
        "Python classes for data, sampling, reward managers or checkpoints",
        "data.custom_cls.path *sampler.path data.sampler.class_path reward.reward_manager.module.path \
         reward.reward_manager.source=register reward_model.reward_loop_* trainer.checkpoint_callback_class",
    ),
    ("a code sandbox; use reward.http.url", "*sandbox_fusion.url"),
    ("HDFS", "trainer.default_hdfs_dir"),
    (
        "resuming a part of a checkpoint",
        "*.checkpoint.load_contents=[model,optimizer,extra] \
         *.checkpoint.load_contents=[model,optimizer,extra,hf_model]",
    ),
    ("Hydra's composition of files", "defaults=[ppo_trainer,_self_] defaults=[_self_]"),
];

/// Keys that do not change what is learned, each with the reason why it is ignored. [`UNSUPPORTED`] is checked first.
pub const NOT_APPLYING: &[(&str, &str)] = &[
    (
        "sequences are always packed, within both the token budget and any count",
        "*.use_remove_padding *use_dynamic_bsz *.pad_to_length *.use_prefix_grouper",
    ),
    (
        "scoring uses the same micro-batches as training",
        "*.log_prob_micro_batch_size* *.log_prob_max_token_len_per_gpu critic.forward_m* \
         reward_model.micro_batch_size* reward_model.forward_m*",
    ),
    (
        "logits are always computed in chunks, with their entropy",
        "*.entropy_from_logits_* *.entropy_checkpointing A.actor.calculate_entropy A.actor.calculate_sum_pi_squared",
    ),
    ("work is always balanced, and never by reordering mini-batches", "trainer.balance_batch"),
    (
        "the actor's strategy serves every model",
        "*.strategy *.fsdp_size *.forward_prefetch *.ulysses_sequence_parallel_size",
    ),
    ("one `precision` serves every model", "A.rollout.dtype *.fsdp_config.*dtype critic.fsdp.*dtype"),
    ("activations are kept or recomputed, never offloaded", "*.enable_activation_offload"),
    (
        "there is no vLLM, SGLang, Ray or torch",
        "A.rollout.name A.rollout.mode A.rollout.*_parallel_size A.rollout.enable_chunked_prefill \
         A.rollout.max_num_batched_tokens A.rollout.free_cache_engine A.rollout.load_format \
         A.rollout.layered_summon A.rollout.engine_kwargs.* A.rollout.nnodes A.rollout.n_gpus_per_node \
         A.rollout.full_determinism A.rollout.cudagraph_capture_sizes A.rollout.enable_prefix_caching \
         A.rollout.logprobs_mode A.rollout.scheduling_policy A.rollout.disable_log_stats A.rollout.multi_stage_wake_up \
         A.rollout.skip_tokenizer_init A.rollout.agent.* A.rollout.checkpoint_engine.* A.rollout.trace.* \
         A.rollout.prometheus.* A.rollout.disaggregation.* A.hybrid_engine data.return_* \
         *.use_torch_compile *.use_fused_kernels *.fused_kernel_options.* *.tiled_mlp.* *.use_liger *.use_shm \
         *.trust_remote_code *.override_config.attn_implementation *reward_model.rollout.* *reward_model.nnodes \
         *reward_model.n_gpus_per_node *reward_model.enable_resource_pool ray_kwargs.* ray_init.* trainer.ray_* \
         trainer.use_v1 trainer.use_legacy_worker_impl global_profiler.* *.profiler.* transfer_queue.* hydra.* \
         *._target_ *.fsdp_config.* critic.fsdp.* distillation.*.inference.* distillation.n* \
         distillation.*.num_replicas",
    ),
    ("the weights are read from `model.path`", "*.megatron.*dist_checkpointing*"),
    (
        "one engine runs every model, and plugins choose the parallelism",
        "*.megatron.* *.veomni.* *.mindspeed.* *.torchtitan.* *.model_engine *.router_replay.* \
         A.rollout.enable_rollout_routing_replay",
    ),
    (
        "data is read once, on every core, and validated whole",
        "data.*_workers data.val_batch_size data.validation_shuffle",
    ),
    (
        "sampled tokens are never tokenized again",
        "A.rollout.multi_turn.tokenization_sanity_check_mode A.rollout.multi_turn.use_inference_chat_template",
    ),
    ("one `seed` serves everything", "*.data_loader_seed A.rollout.seed"),
    ("the schedule spans the run's steps", "*.optim.total_training_steps"),
    ("groups are refilled a batch at a time", "data.gen_batch_size algorithm.filter_groups.max_inflight_gen_batches"),
    ("each shaper's contribution is always logged", "*.overlong_buffer_cfg.log"),
    (
        "a checkpoint always holds everything, with the models as Hugging Face folders",
        "*.checkpoint.save_contents *.checkpoint.async_save *.checkpoint.strict trainer.del_local_ckpt_after_load \
         trainer.esi_redundant_time",
    ),
    (
        "they tune a feature that is off",
        "A.rollout.multi_turn.* *.qat.* *.mtp.* *.model.lora.* distillation.* algorithm.pf_ppo.* trainer.v1.* skip.* \
         *sandbox_fusion.* data.custom_cls.* reward.reward_manager.module.* data.image_* \
         A.actor.freeze_vision_tower *.optim.min_lr *.optim.lr_wsd_*",
    ),
];
