//! All the ranks of this job: joining them, where they are, and ending together.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::group::Group;
use crate::launcher::Launcher;
use crate::mpi::{Mpi, Operation};
use crate::process::end_with_parent;
use crate::{heartbeat, lifeline};

/// How long a rank that has failed waits to see whether all have.
const PATIENCE: Duration = Duration::from_secs(2);

/// By default, this process alone.
#[derive(Clone, Copy, Default)]
pub struct World {
    pub all: Group,
    /// The same ranks, for nothing but [`World::have_all_failed`].
    failures: Group,
    pub placement: Placement,
}

#[derive(Clone, Copy)]
pub struct Placement {
    /// On this rank's host.
    pub ranks_here: usize,
    /// Of those, the ones before this.
    pub rank_here: usize,
    /// Of those, the ones that may run on the same cores.
    pub ranks_on_these_cores: usize,
    /// The ranks of each host, if hosts have equal runs of consecutive ranks; else all.
    pub ranks_per_node: usize,
}

impl Default for Placement {
    fn default() -> Self {
        Self { ranks_here: 1, rank_here: 0, ranks_on_these_cores: 1, ranks_per_node: 1 }
    }
}

impl World {
    /// Starts MPI if a launcher started several ranks.
    pub fn join() -> Result<Self> {
        let Some(launcher) = Launcher::find().filter(|launcher| launcher.ranks > 1) else { return Ok(Self::default()) };
        // So that no rank outlives a launcher that is killed.
        end_with_parent()?;
        let (path, library) = launcher.library()?;
        let all = Group::of(Some(Mpi::start(library)?));
        // With a library that does not match its launcher, each rank would train alone.
        ensure!(
            all.size() == launcher.ranks,
            "the launcher started {} ranks ({}), and the MPI library {} sees {}, so they do not belong together; set \
         RLHF_MPI_LIBRARY to the launcher's library, or under srun choose --mpi=pmi2 or --mpi=pmix",
            launcher.ranks,
            launcher.variable,
            path.display(),
            all.size()
        );
        lifeline::hold(all.rank(), all.size());
        Ok(Self { all, failures: all.split(0)?, placement: locate(all)? })
    }

    /// For a rank that has met an error: whether all have met this one, and so can still act together.
    pub fn have_all_failed(self, error: &str) -> bool {
        static ANSWER: OnceLock<bool> = OnceLock::new();
        let ask = |group: Group| {
            let have_arrived = group.start(Operation::AllGather, vec![0_u8])?.is_done_within(PATIENCE)?;
            anyhow::Ok(have_arrived && group.exchange(error.to_owned())?.iter().all(|other| other == error))
        };
        self.all.size() == 1 || *ANSWER.get_or_init(|| ask(self.failures).unwrap_or(false))
    }

    /// When every rank is done.
    pub fn leave(self) -> Result<()> {
        self.all.barrier()?;
        heartbeat::stop()?;
        lifeline::release();
        self.all.mpi.map_or(Ok(()), |all| all.finalize())
    }

    /// Has MPI end every rank. If it returns, this one is to exit, which the launcher notices.
    pub fn abort(self, code: u8) {
        lifeline::release();
        if let Some(all) = self.all.mpi {
            // Time for the launcher to pass on what was printed.
            std::thread::sleep(Duration::from_millis(200));
            all.abort(code);
        }
    }
}

fn locate(all: Group) -> Result<Placement> {
    // Where there is no such file, as on macOS, ranks are not bound to cores.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let cores = status.lines().find(|line| line.starts_with("Cpus_allowed:")).map(str::to_owned);
    let places: Vec<(String, Option<String>)> =
        all.exchange((sysinfo::System::host_name().unwrap_or_default(), cores))?;
    let here = &places[all.rank()];
    let nodes: Vec<usize> = places.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len).collect();
    Ok(Placement {
        ranks_here: places.iter().filter(|place| place.0 == here.0).count(),
        rank_here: places[..all.rank()].iter().filter(|place| place.0 == here.0).count(),
        ranks_on_these_cores: places.iter().filter(|place| *place == here).count(),
        ranks_per_node: if nodes.iter().all(|&ranks| ranks == nodes[0]) { nodes[0] } else { all.size() },
    })
}
