//! All the ranks of a job: starting MPI, finding which ranks share a node, and shutting down.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::group::ProcessGroup;
use crate::launcher::Launcher;
use crate::mpi::{Collective, Mpi};
use crate::process::end_with_parent;
use crate::{heartbeat, lifeline, watchdog};

/// How long a rank that has failed waits to learn whether all the others have failed too.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(2);

/// All the ranks of this job. The default world contains only this process.
#[derive(Clone, Copy, Default)]
pub struct World {
    /// The process group of all ranks.
    pub group: ProcessGroup,
    /// A second group of all ranks, used only by [`World::have_all_failed`].
    failure_group: ProcessGroup,
    pub placement: Placement,
}

/// Where this rank runs, relative to the others.
#[derive(Clone, Copy)]
pub struct Placement {
    /// The number of ranks on this rank's node.
    pub local_world_size: usize,
    /// This rank's index among the ranks on its node.
    pub local_rank: usize,
    /// The number of ranks on this node that have the same CPU affinity as this rank, including itself.
    pub ranks_sharing_cores: usize,
    /// The number of ranks on each node, if every node has an equal block of consecutive ranks. Otherwise it is the
    /// world size.
    pub ranks_per_node: usize,
}

impl Default for Placement {
    fn default() -> Self {
        Self { local_world_size: 1, local_rank: 0, ranks_sharing_cores: 1, ranks_per_node: 1 }
    }
}

impl World {
    /// Initializes MPI if a launcher started several ranks. Otherwise, returns a world of one.
    pub fn init() -> Result<Self> {
        let Some(launcher) = Launcher::find().filter(|launcher| launcher.ranks > 1) else { return Ok(Self::default()) };
        // No rank may outlive a launcher that is killed.
        end_with_parent()?;
        let (path, library) = launcher.library()?;
        let all = ProcessGroup::new(Some(Mpi::init(library)?));
        // If the library does not match the launcher, each rank sees a world of one and would train alone.
        ensure!(
            all.size() == launcher.ranks,
            "the launcher started {} ranks ({}), and the MPI library {} sees {}, so they do not belong together; set \
         RLHF_MPI_LIBRARY to the launcher's library, or under srun choose --mpi=pmi2 or --mpi=pmix",
            launcher.ranks,
            launcher.variable,
            path.display(),
            all.size()
        );
        lifeline::connect(all.rank(), all.size());
        Ok(Self { group: all, failure_group: all.split(0)?, placement: find_placement(all)? })
    }

    /// Starts the watchdog and the heartbeat. Every rank must call this.
    ///
    /// If a collective or a rank is stuck for `timeout_seconds`, `report` is called with the cause, and the job is
    /// aborted. A later call only changes the timeout.
    pub fn start_watchdog(self, timeout_seconds: u64, report: impl Fn(&str) + Send + Sync + 'static) -> Result<()> {
        let abort = move |cause: &str| {
            report(cause);
            self.abort(1);
        };
        let is_first_call = watchdog::configure(timeout_seconds, abort)?;
        if is_first_call && let Some(ring) = self.group.split(0)?.mpi {
            heartbeat::start(ring)?;
        }
        Ok(())
    }

    /// Whether every rank has failed with this same `error`, in which case they can still run collectives together.
    /// Only a rank that has failed calls this. Later calls return the first call's answer.
    pub fn have_all_failed(self, error: &str) -> bool {
        static ANSWER: OnceLock<bool> = OnceLock::new();
        if self.group.size() == 1 {
            return true;
        }
        *ANSWER.get_or_init(|| self.compare_errors(error).unwrap_or(false))
    }

    fn compare_errors(self, error: &str) -> Result<bool> {
        let mut barrier = self.failure_group.start(Collective::AllGather, vec![0_u8])?;
        if !barrier.wait_timeout(FAILURE_TIMEOUT)? {
            return Ok(false);
        }
        let errors = self.failure_group.all_gather_object(error.to_owned())?;
        Ok(errors.iter().all(|other| other == error))
    }

    /// Waits for every rank, and shuts MPI down.
    pub fn finalize(self) -> Result<()> {
        self.group.barrier()?;
        heartbeat::stop()?;
        lifeline::announce_exit();
        self.group.mpi.map_or(Ok(()), |all| all.finalize())
    }

    /// Asks MPI to end every rank. If this returns, the caller must exit, which the launcher notices.
    pub fn abort(self, code: u8) {
        lifeline::announce_exit();
        if let Some(all) = self.group.mpi {
            // This gives the launcher time to forward what has been printed.
            std::thread::sleep(Duration::from_millis(200));
            all.abort(code);
        }
    }
}

fn find_placement(all: ProcessGroup) -> Result<Placement> {
    // On systems without this file, such as macOS, ranks are not bound to cores.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let cores = status.lines().find(|line| line.starts_with("Cpus_allowed:")).map(str::to_owned);
    let host = sysinfo::System::host_name().unwrap_or_default();
    let (hosts, affinities): (Vec<String>, Vec<Option<String>>) =
        all.all_gather_object((host, cores))?.into_iter().unzip();
    let local_ranks: Vec<usize> = (0..all.size()).filter(|&rank| hosts[rank] == hosts[all.rank()]).collect();
    let node_sizes: Vec<usize> = hosts.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
    let is_uniform = node_sizes.iter().all(|&size| size == node_sizes[0]);
    Ok(Placement {
        local_world_size: local_ranks.len(),
        local_rank: local_ranks.iter().filter(|&&rank| rank < all.rank()).count(),
        ranks_sharing_cores: local_ranks.iter().filter(|&&rank| affinities[rank] == affinities[all.rank()]).count(),
        ranks_per_node: if is_uniform { node_sizes[0] } else { all.size() },
    })
}
