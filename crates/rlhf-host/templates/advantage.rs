use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

struct Mine {
    scale: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "Each reward less its group's mean";
    const NEEDS: Needs = Needs::GROUPS;
    const PARAMS: &[Param] = &[Param::new("scale", "1.0", "multiplies the advantage")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { scale: params.number("scale", "0 or more", |value| value >= 0.0)? })
    }
}

impl Advantage for Mine {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let scores = batch.scores();
        let tokens = batch.sequences().collect::<Vec<_>>();
        for group in batch.groups() {
            let mean = group.iter().map(|&member| scores[member]).sum::<f64>() / group.len() as f64;
            for member in group {
                advantages[tokens[member].clone()].fill((self.scale * (scores[member] - mean)) as f32);
            }
        }
        returns.copy_from_slice(advantages);
        Ok(())
    }
}

rlhf_core::export_plugins!(advantage: Mine);
