//! Decides how PPO corrects for responses that another policy sampled, and where its old log-probabilities come from.

use anyhow::{Result, ensure};
use rlhf_model::Hardware;
use rlhf_settings::{BypassLoss, DraftSettings, Importance};
use rlhf_train::correction::RolloutCorrection;
use rlhf_train::ppo::OldPolicySpec;

use crate::plugins::ObjectivePlugins;
use crate::spec::{DataSpec, PpoSpec, SourceKind};

/// Returns `None` for the other objectives.
pub fn resolve_ppo(
    draft: &mut DraftSettings,
    plugins: &ObjectivePlugins,
    data: DataSpec,
    hardware: Hardware,
) -> Result<Option<PpoSpec>> {
    let Some(algorithm) = plugins.ppo() else { return Ok(None) };
    draft.settings.algorithm.importance = resolve_importance(draft, data)?;

    let settings = &draft.settings;
    let changes_loss = settings.algorithm.importance != Importance::Off
        || !settings.algorithm.rejection.is_empty()
        || settings.algorithm.bypass;
    let reports_mismatch = !data.is_offline && settings.rollout.recompute_log_probs;
    let correction =
        if changes_loss || reports_mismatch { Some(RolloutCorrection::new(&settings.algorithm)?) } else { None };
    let old_policy = OldPolicySpec::new(settings, algorithm.advantage.descriptor(), correction.as_ref(), hardware);
    Ok(Some(PpoSpec { correction, old_policy }))
}

/// Never returns `Auto`.
fn resolve_importance(draft: &mut DraftSettings, data: DataSpec) -> Result<Importance> {
    let algorithm = &draft.settings.algorithm;
    if data.is_offline && !data.has_rollout_log_probs {
        ensure!(
            algorithm.rejection.is_empty() && !algorithm.bypass,
            "algorithm.rejection and algorithm.bypass need `rollout_log_probs`, and the rows have none; leave them out"
        );
        draft.mark_unused(&["algorithm.importance"], "the rows have no `rollout_log_probs`");
        return Ok(Importance::Off);
    }
    if algorithm.bypass && algorithm.bypass_loss == BypassLoss::PpoClip {
        draft.mark_unused(&["algorithm.importance"], "in bypass mode the ratio itself is against the sampler");
        return Ok(Importance::Off);
    }
    let is_off_policy =
        data.has_rollout_log_probs || data.replays || SourceKind::of(&draft.settings, data) == SourceKind::Asynchronous;
    Ok(match algorithm.importance {
        Importance::Auto if is_off_policy => Importance::Token,
        Importance::Auto => Importance::Off,
        chosen => chosen,
    })
}
