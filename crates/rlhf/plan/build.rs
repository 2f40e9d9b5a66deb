//! Builds the parts of a run from what was planned.

use rlhf_model::{Model, Sampling};
use rlhf_settings::{Learning, Settings};
use rlhf_train::dataset::Dataset;
use rlhf_train::learner::Learner;
use rlhf_train::policy::{Responder, Splitter};

use super::device::peak_flops;
use super::job::Job;
use super::options::{pass_limits, sampler_config};
use crate::validation::Validator;

impl Job {
    /// As training samples.
    pub fn responder(&self) -> Responder {
        let settings = &self.config.settings;
        Responder::new(
            sampler_config(settings, self.machines.hardware),
            settings,
            self.tokenizer.clone(),
            self.cluster.clone(),
        )
    }

    pub fn validator(&self, data: Dataset) -> Validator<'_> {
        let settings @ Settings { val, .. } = &self.config.settings;
        let sampling = Sampling { temperature: val.temperature as f32, top_k: val.top_k, top_p: val.top_p as f32 };
        let responder = self.responder().with(sampling, val.n);
        Validator { data, responder, settings, tokenizer: &self.tokenizer, world: self.world.all, spares_dumps: false }
    }

    pub fn learner(&self, name: &'static str, model: Model, learning: &Learning, total_steps: usize) -> Learner {
        let settings = &self.config.settings;
        let splitter =
            Splitter { limits: pass_limits(learning, settings, self.machines.hardware), cluster: self.cluster.clone() };
        let loss_scale_factor = learning.loss_scale_factor.or(Some(settings.data.max_response_length as f64));
        let learning = Learning { loss_scale_factor, ..learning.clone() };
        Learner::new(name, model, learning, splitter, peak_flops(&*self.cluster.kernels, &settings.gpu), total_steps)
    }
}
