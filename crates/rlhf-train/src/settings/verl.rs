//! verl's keys: those that have one of ours, and those that have no part to play here.
//!
//! In the tables `A.` stands for `actor_rollout_ref.`, and `*` for any text.

/// verl's key, and ours. A key that is the same in both is not listed.
const ALIASES: &[(&str, &str)] = &[
    ("data.seed", "seed"),
    ("data.train_batch_size", "data.batch_size"),
    ("data.apply_chat_template_kwargs", "data.template_args"),
    ("data.apply_chat_template_kwargs.*", "data.template_args.*"),
    ("A.model.path", "model.path"),
    ("A.model.lora_rank", "model.lora_rank"),
    ("A.model.lora_alpha", "model.lora_alpha"),
    ("A.model.target_modules", "model.lora_targets"),
    ("A.model.enable_gradient_checkpointing", "actor.recompute"),
    ("A.ref.model.path", "reference.path"),
    ("A.rollout.n", "rollout.n"),
    ("A.rollout.temperature", "rollout.temperature"),
    ("A.rollout.top_k", "rollout.top_k"),
    ("A.rollout.top_p", "rollout.top_p"),
    ("A.rollout.ignore_eos", "rollout.ignore_eos"),
    ("A.rollout.calculate_log_probs", "rollout.recompute_log_probs"),
    ("A.rollout.max_num_seqs", "rollout.max_sequences"),
    ("A.rollout.val_kwargs.n", "val.n"),
    ("A.rollout.val_kwargs.temperature", "val.temperature"),
    ("A.rollout.val_kwargs.top_k", "val.top_k"),
    ("A.rollout.val_kwargs.top_p", "val.top_p"),
    ("A.actor.entropy_coeff", "actor.entropy_coeff"),
    ("A.actor.use_kl_loss", "algorithm.kl_in_loss"),
    ("A.actor.kl_loss_type", "plugins.kl"),
    ("A.actor.kl_loss_coef", "plugins.kl_control.kl_coef"),
    ("A.actor.policy_loss.loss_mode", "plugins.policy_loss"),
    ("A.actor.policy_loss.*", "plugins.policy_loss.*"),
    (CLIP_RATIO, "plugins.policy_loss.clip_ratio_low"),
    (CLIP_RATIO, "plugins.policy_loss.clip_ratio_high"),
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
    ("critic.model.path", "critic.path"),
    ("critic.model.enable_gradient_checkpointing", "critic.recompute"),
    ("trainer.critic_warmup", "critic.warmup"),
    ("trainer.total_epochs", "trainer.epochs"),
    ("trainer.total_training_steps", "trainer.steps"),
    ("trainer.test_freq", "val.every"),
    ("trainer.val_before_train", "val.before_train"),
    ("trainer.log_val_generations", "val.show"),
    ("trainer.default_local_dir", "trainer.out"),
    ("trainer.project_name", "trainer.project"),
    ("trainer.experiment_name", "trainer.experiment"),
];

/// The same, for what follows `A.actor.` or `critic.` in verl, and `actor.` or `critic.` here.
const LEARNING: &[(&str, &str)] = &[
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

/// Sets both bounds, unless they are set themselves.
const CLIP_RATIO: &str = "A.actor.clip_ratio";

/// Keys that change nothing that is learned, and why they have no effect.
pub const NOT_APPLYING: &[(&str, &[&str])] = &[
    (
        "sequences are always packed, within both the token budget and any count",
        &["*.use_remove_padding", "*use_dynamic_bsz"],
    ),
    (
        "scoring uses the same micro-batches as training",
        &["*.log_prob_micro_batch_size*", "*.log_prob_max_token_len_per_gpu", "critic.forward_m*"],
    ),
    ("logits are always computed in chunks", &["*.entropy_from_logits_with_chunking", "*.entropy_checkpointing"]),
    ("validation samples whenever its temperature is above 0", &["A.rollout.val_kwargs.do_sample"]),
    ("mini-batches are never reordered to balance them", &["trainer.balance_batch"]),
    (
        "this is one process on the CPU",
        &[
            "trainer.n_gpus_per_node",
            "trainer.nnodes",
            "*.strategy",
            "*.fsdp_config.*",
            "critic.fsdp.*",
            "*.ulysses_sequence_parallel_size",
            "A.rollout.gpu_memory_utilization",
        ],
    ),
    (
        "there is no vLLM, SGLang, Ray or torch",
        &[
            "A.rollout.name",
            "A.rollout.mode",
            "A.rollout.tensor_model_parallel_size",
            "A.rollout.enable_chunked_prefill",
            "A.rollout.max_num_batched_tokens",
            "A.rollout.enforce_eager",
            "A.rollout.free_cache_engine",
            "A.rollout.load_format",
            "A.rollout.layered_summon",
            "A.rollout.engine_kwargs.*",
            "data.return_raw_chat",
            "*.megatron.*",
            "*.use_torch_compile",
            "*.use_fused_kernels",
            "*.use_liger",
            "*.use_shm",
            "ray_kwargs.*",
            "global_profiler.*",
            "transfer_queue.*",
        ],
    ),
    ("metrics go to the console and to metrics.jsonl", &["trainer.logger"]),
    (
        "no checkpoints are written, only the final model",
        &["trainer.save_freq", "trainer.resume_mode", "trainer.max_*_ckpt_to_keep", "*.checkpoint.save_contents"],
    ),
];

/// `A.` written out.
pub fn spell(key: &str) -> String {
    key.strip_prefix("A.").map_or(key.into(), |rest| format!("actor_rollout_ref.{rest}"))
}

/// Every pair of verl's key and ours.
pub fn aliases() -> impl Iterator<Item = (String, String)> {
    let learning = [("A.actor", "actor"), ("critic", "critic")].into_iter().flat_map(|(theirs, ours)| {
        LEARNING.iter().map(move |(their_key, our_key)| (format!("{theirs}.{their_key}"), format!("{ours}.{our_key}")))
    });
    let all = ALIASES.iter().map(|(theirs, ours)| (theirs.to_string(), ours.to_string())).chain(learning);
    all.filter(|(theirs, ours)| theirs != ours).map(|(theirs, ours)| (spell(&theirs), ours))
}

/// The settings that one of verl's keys sets; none if it is not one.
pub(super) fn translate(key: &str) -> Vec<String> {
    let exact: Vec<String> = aliases().filter(|(theirs, _)| theirs == key).map(|(_, ours)| ours).collect();
    let by_pattern =
        |(theirs, ours): (String, String)| Some(ours.replace('*', key.strip_prefix(theirs.strip_suffix('*')?)?));
    if exact.is_empty() { aliases().filter_map(by_pattern).collect() } else { exact }
}

/// Whether a key yields to more specific ones, wherever they stand.
pub(super) fn is_general(key: &str) -> bool {
    key == spell(CLIP_RATIO)
}

pub(super) fn why_not_applying(key: &str) -> Option<&'static str> {
    NOT_APPLYING.iter().find(|(_, keys)| keys.iter().any(|pattern| matches(&spell(pattern), key))).map(|(why, _)| *why)
}

fn matches(pattern: &str, key: &str) -> bool {
    let Some((start, more)) = pattern.split_once('*') else { return pattern == key };
    key.strip_prefix(start)
        .is_some_and(|rest| (0..=rest.len()).any(|skip| rest.get(skip..).is_some_and(|end| matches(more, end))))
}
