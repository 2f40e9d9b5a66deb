use rlhf_core::{Parallel, Params, Plugin, Result, Work};

struct Mine;

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "Deals the prompts out to the workers in turn";

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Parallel for Mine {
    fn balance(&mut self, work: &Work, owners: &mut [u32]) -> Result<()> {
        for (turn, group) in work.groups().into_iter().enumerate() {
            group.into_iter().for_each(|sequence| owners[sequence] = (turn % work.workers) as u32);
        }
        Ok(())
    }
}

rlhf_core::export_plugins!(parallel: Mine);
