//! Turns verl's [`Switches`] into our settings.

use anyhow::{Context, Result, bail, ensure};
use rlhf_host::PluginSpec;

use crate::draft::DraftSettings;
use crate::tree::Section;
use crate::tree::{AgentLoop, Device, RewardManager};
use crate::verl::{Engine, Resume, Switches};

impl DraftSettings {
    pub(super) fn apply_switches(&mut self) -> Result<()> {
        let switches = self.switches.clone();
        if switches.do_sample == Some(false) {
            self.settings.val.temperature = 0.0;
            self.mark_unused(&["val.temperature"], "validation is greedy (do_sample=false)");
        }
        if switches.device.as_deref() == Some("cpu") {
            self.settings.device = Device::Cpu;
            self.given.remove("verl.device");
        }
        if switches.eager {
            self.settings.gpu.graphs = false;
        }
        self.switch_engine(switches.engine)?;
        self.switch_lengths(&switches);
        self.switch_reward_function(&switches);
        self.switch_reward_model(&switches)?;
        self.switch_distillation(&switches)?;
        self.switch_tools(&switches)?;
        self.switch_overlong_buffer(&switches)?;
        self.switch_strategies(&switches)?;
        self.switch_checkpoints(switches)
    }

    /// verl's choice of training engine matters here only for the defaults that it brings.
    fn switch_engine(&mut self, engine: Engine) -> Result<()> {
        match engine {
            Engine::Dp | Engine::Megatron => {
                self.mark_unused(&["verl.engine"], "one engine runs every model, and plugins choose the parallelism")
            }
            Engine::TorchTitan => bail!(
                "model_engine=torchtitan would change what is learned, since it decays the rate linearly, which rlhf \
                 does not support; leave the key out"
            ),
            Engine::VeOmni => {
                for key in ["actor.lr_schedule", "critic.lr_schedule"] {
                    if !self.is_given(key) {
                        self.settings.set(key, &"cosine".into())?;
                    }
                }
            }
        }
        Ok(())
    }

    fn switch_strategies(&mut self, switches: &Switches) -> Result<()> {
        let is_fsdp = switches.strategy.as_ref().is_some_and(|strategy| strategy.starts_with("fsdp"));
        if !is_fsdp {
            self.mark_unused(&["verl.strategy"], "rlhf shards with fsdp alone");
        }
        let mut fsdp_params = Vec::new();
        if let Some(size) = switches.fsdp_size {
            fsdp_params.push(("size".into(), size.to_string()));
        }
        if switches.prefetch {
            fsdp_params.push(("prefetch".into(), "true".into()));
        }
        if is_fsdp || !fsdp_params.is_empty() {
            self.add_strategy("fsdp", fsdp_params)?;
        }
        if switches.ulysses > 1 {
            self.add_strategy("ulysses", vec![("size".into(), switches.ulysses.to_string())])?;
        }
        Ok(())
    }

    /// If the user has also named the strategy as a plugin, the parameters given there override `params`.
    fn add_strategy(&mut self, name: &str, params: Vec<(String, String)>) -> Result<()> {
        let specs = &mut self.settings.plugins.slot("parallel")?.specs;
        match specs.iter_mut().find(|spec| spec.name.as_deref() == Some(name)) {
            Some(named) => named.params = [params, named.params.clone()].concat(),
            None => specs.push(PluginSpec { name: Some(name.into()), params, ..PluginSpec::default() }),
        }
        Ok(())
    }

    fn switch_reward_function(&mut self, switches: &Switches) {
        let is_verls =
            !self.settings.reward.function.path.is_empty() && self.is_given_by_verl_key("reward.function.path");
        let by_default = (is_verls && !self.is_given("reward.function.manager")).then_some(RewardManager::Naive);
        if let Some(manager) = switches.reward_manager.or(by_default) {
            self.settings.reward.function.manager = manager;
        }
    }

    fn switch_reward_model(&mut self, switches: &Switches) -> Result<()> {
        let is_verls = self.is_given_by_verl_key("reward.model.path");
        let reward = &self.settings.reward;
        let reason = if !switches.reward_model.unwrap_or(!is_verls) {
            "the reward model is off (reward.reward_model.enable)"
        } else if switches.reward_model.is_some() && reward.model.path.is_none() {
            bail!("the reward model is enabled but not named; set reward.reward_model.model_path")
        } else if is_verls && !reward.function.path.is_empty() && self.is_given_by_verl_key("reward.function.path") {
            "the reward function alone gives the score, as in verl, though here it gets no reward_router_address \
             (reward.model.path would add the two up)"
        } else {
            return Ok(());
        };
        self.settings.reward.model.path = None;
        self.mark_unused(&["reward.model"], reason);
        Ok(())
    }

    fn switch_distillation(&mut self, switches: &Switches) -> Result<()> {
        if !switches.distillation.unwrap_or(!self.is_given_by_verl_key("teacher.path")) {
            self.settings.teacher.path = None;
            self.mark_unused(&["teacher", "plugins.teacher_kl", "plugins.teacher_loss"], "distillation.enabled is off");
            return Ok(());
        } else if switches.distillation.is_none() {
            return Ok(());
        }
        let is_teacher = |key: &String| key.starts_with("distillation.") && key.ends_with(".model_path");
        ensure!(
            self.settings.teacher.path.is_some() && !self.not_applying.values().flatten().any(is_teacher),
            "distillation needs one teacher, and rlhf does not support several; set only \
             distillation.teacher_models.teacher_model.model_path"
        );
        let estimators = &self.settings.plugins.slot("teacher_kl")?.specs;
        ensure!(
            estimators.iter().all(|spec| spec.name.as_deref() != Some("forward_kl_topk")),
            "rlhf does not support loss_mode=forward_kl_topk; `rlhf distill teacher.divergence=forward_kl` takes that \
             KL over the whole vocabulary"
        );
        Ok(())
    }

    fn switch_tools(&mut self, switches: &Switches) -> Result<()> {
        let is_asked = self.is_given("tools.default_loop") && self.settings.tools.default_loop == AgentLoop::Tools;
        self.mark_unused(&["verl.measured_tools"], "prompts are always measured with the rollout's tools");
        if switches.multi_turn == Some(false) && !is_asked && self.settings.tools.are_verls() {
            self.settings.tools.verl_config = None;
            self.settings.tools.verl_functions = None;
            self.mark_unused(&["tools.verl_config", "tools.verl_functions"], "multi_turn.enable is off");
        }
        if !self.settings.has_task() {
            ensure!(
                switches.multi_turn != Some(true),
                "multi_turn.enable is on, and there are no tools; \
                 set actor_rollout_ref.rollout.multi_turn.tool_config_path"
            );
            self.mark_unused(&["verl.multi_turn", "verl.user_turns"], "there are no tools");
        }
        let tools = &mut self.settings.tools;
        // As in verl, 0 is no limit. The assistant has one more turn than the user.
        let assistant_limit = self.settings.rollout.max_turns.filter(|&count| count > 0);
        let user_limit = switches.user_turns.filter(|&count| count > 0);
        self.settings.rollout.max_turns = assistant_limit.into_iter().chain(user_limit.map(|count| count + 1)).min();
        if tools.are_verls() {
            tools.max_parallel_calls.get_or_insert(1);
            tools.max_result_length.get_or_insert(256);
        }
        Ok(())
    }

    fn switch_overlong_buffer(&mut self, switches: &Switches) -> Result<()> {
        let keys = ["verl.overlong", "verl.overlong_len", "verl.overlong_factor", "verl.overlong_limit"];
        if switches.reward_manager != Some(RewardManager::Dapo) || !switches.overlong {
            self.mark_unused(
                &keys,
                "the overlong buffer needs reward_manager.name=dapo and overlong_buffer_cfg.enable=true",
            );
            return Ok(());
        }
        let length = switches
            .overlong_len
            .context("the overlong buffer has no length; set reward.reward_kwargs.overlong_buffer_cfg.len")?;
        let limit = switches.overlong_limit.unwrap_or(self.settings.data.max_response_length);
        ensure!(
            length <= limit,
            "overlong_buffer_cfg.len is {length}, more than the response limit of {limit} (max_resp_len); lower it"
        );
        let spec = format!(
            "length_penalty:overlong_len={length},penalty_factor={},max_resp_len={limit}",
            switches.overlong_factor
        );
        self.settings.plugins.slot("shapers")?.specs.insert(0, spec.parse()?);
        Ok(())
    }

    fn switch_checkpoints(&mut self, switches: Switches) -> Result<()> {
        let checkpoint = &mut self.settings.checkpoint;
        let keep =
            switches.keep_actor.max(switches.keep_critic).filter(|&keep| keep > 0).or(switches.keep_one.then_some(1));
        checkpoint.keep = keep.or(checkpoint.keep);
        if switches.resume_mode == Resume::Disable {
            checkpoint.resume = false;
        }
        if switches.resume_mode == Resume::Path {
            checkpoint.resume_from =
                Some(switches.resume_from.context("trainer.resume_mode=resume_path needs trainer.resume_from_path")?);
        } else if switches.resume_from.is_some() {
            self.mark_unused(&["verl.resume_from"], "trainer.resume_mode is not resume_path");
        }
        Ok(())
    }
}
