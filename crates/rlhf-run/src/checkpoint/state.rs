//! All that a run carries from one step to the next, besides tensors.

use std::path::Path;

use anyhow::{Context, Result};
use rlhf_track::{Events, Metrics, Sample};
use rlhf_train::learner::{Learner, LearnerState};
use rlhf_train::{Adviser, Guard};
use serde::{Deserialize, Serialize};

use crate::trainer::Trainer;
use crate::validation::Validation;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    /// The last step that was taken.
    pub step: usize,
    /// The batches read from the dataset so far. Dynamic sampling reads several in a step.
    pub batches: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    pub position: Position,
    /// The state of the actor, and of any critic.
    learners: Vec<LearnerState>,
    plugins: Vec<PluginState>,
    guard: Guard,
    events: Events,
    pub journal: Journal,
}

#[derive(Clone, Serialize, Deserialize)]
struct PluginState {
    slot: String,
    name: String,
    bytes: Vec<u8>,
}

/// What the training loop remembers about logging and validation.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Journal {
    /// The last step's metrics and samples, until it has been validated and logged.
    pub pending: Option<(Metrics, Vec<Sample>)>,
    pub adviser: Adviser,
    /// The validation before training.
    pub first_validation: Option<Validation>,
    pub last_validation: Option<Validation>,
    pub best: Option<Best>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Best {
    pub metric: String,
    pub step: usize,
    pub score: f64,
}

impl State {
    pub(crate) fn capture(trainer: &mut Trainer, step: usize, journal: &Journal) -> Result<Self> {
        let mut plugins = Vec::new();
        for (slot, instance) in trainer.plugins() {
            plugins.push(PluginState {
                slot: slot.into(),
                name: instance.descriptor().name.clone(),
                bytes: instance.save()?,
            });
        }
        Ok(Self {
            position: Position { step, batches: trainer.source.order().position },
            learners: trainer.objective.learners().into_iter().map(Learner::state).collect(),
            plugins,
            guard: trainer.guard.clone(),
            events: trainer.events.clone(),
            journal: journal.clone(),
        })
    }

    /// Whether the trainer's weights are still those that go with this state.
    pub(crate) fn matches_weights_of(&self, trainer: &Trainer) -> bool {
        trainer.objective.learners().into_iter().map(Learner::state).eq(self.learners.iter().copied())
    }

    pub(crate) fn restore(&self, trainer: &mut Trainer, checkpoint: &Path) -> Result<()> {
        for (index, learner) in trainer.objective.learners_mut().into_iter().enumerate() {
            let state = self.learners.get(index).with_context(|| format!("it has no {}", learner.name))?;
            learner.load(checkpoint, *state)?;
        }
        // A run that branches off may have other plugins, which start afresh.
        let mut stored: Vec<&PluginState> = self.plugins.iter().collect();
        for (slot, instance) in trainer.plugins() {
            let name = &instance.descriptor().name;
            if let Some(index) = stored.iter().position(|state| state.slot == slot && state.name == *name) {
                instance.load(&stored.remove(index).bytes)?;
            }
        }
        trainer.source.order().position = self.position.batches;
        trainer.guard = self.guard.clone();
        trainer.events = self.events.clone();
        Ok(())
    }
}
