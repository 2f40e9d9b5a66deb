//! What started this process, which MPI library goes with that, and starting a launcher for `--ranks`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::process::supervise;

const LIBRARY: &str = "RLHF_MPI_LIBRARY";
const OPEN_MPI: [&str; 2] = ["libmpi.so.40", "libmpi.40.dylib"];
const MPICH: [&str; 4] = ["libmpich.so.12", "libmpi.so.12", "libmpi_cray.so.12", "libmpi.12.dylib"];
const INSTALL: &str = "install MPICH or Open MPI, as with `apt install mpich` or `conda install -c conda-forge mpich`";

pub(crate) struct Launcher {
    pub ranks: usize,
    pub variable: &'static str,
    libraries: Vec<&'static str>,
}

impl Launcher {
    pub fn find() -> Option<Self> {
        let either = [&MPICH[..], &OPEN_MPI].concat();
        // Slurm's PMIx plugin sets no PMI_SIZE, and is the one that Open MPI uses.
        let slurm = [&OPEN_MPI[..], &MPICH].concat();
        let kinds =
            [("OMPI_COMM_WORLD_SIZE", OPEN_MPI.to_vec()), ("PMI_SIZE", either), ("SLURM_STEP_NUM_TASKS", slurm)];
        kinds.into_iter().find_map(|(variable, libraries)| {
            Some(Self { ranks: std::env::var(variable).ok()?.parse().ok()?, variable, libraries })
        })
    }

    /// Beside the launcher's own program if it is there, since a library of another installation may not work with it.
    pub fn library(&self) -> Result<(PathBuf, Library)> {
        let parent = rlhf_process::program_of(std::os::unix::process::parent_id());
        let beside = |program: &Path| Some(program.parent()?.parent()?.join("lib"));
        let own = parent.as_deref().and_then(beside);
        let folders = own.into_iter().chain([PathBuf::new()]).chain(on_path("mpirun").as_deref().and_then(beside));
        let candidates: Vec<PathBuf> = match std::env::var_os(LIBRARY) {
            Some(named) => vec![named.into()],
            None => folders.flat_map(|folder| self.libraries.iter().map(move |name| folder.join(name))).collect(),
        };
        let tried = if let [named] = &candidates[..] { named.display().to_string() } else { self.libraries.join(", ") };
        let found = candidates.into_iter().find_map(|path| Some((path.clone(), open(&path)?)));
        found.with_context(|| format!("cannot load an MPI library ({tried}); {INSTALL}, or set {LIBRARY} to its path"))
    }
}

#[allow(unsafe_code)]
fn open(path: &Path) -> Option<Library> {
    // SAFETY: this is the user's MPI, which is never unloaded. Open MPI's own plugins need its symbols to be global.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.ok()
}

fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

fn mpirun() -> Option<PathBuf> {
    std::env::var_os("RLHF_MPIRUN").map(PathBuf::from).or(on_path("mpirun")).or(on_path("mpiexec"))
}

fn is_open_mpi(launcher: &Path) -> bool {
    let version = Command::new(launcher).arg("--version").output();
    version.is_ok_and(|output| {
        ["Open MPI", "OpenRTE"].iter().any(|name| String::from_utf8_lossy(&output.stdout).contains(name))
    })
}

/// Describes the launcher that started this process or that `--ranks` would use, and the library that goes with it.
pub fn find_mpi() -> Result<String> {
    if let Some(launcher) = Launcher::find() {
        return Ok(format!("{} ranks, with {}", launcher.ranks, launcher.library()?.0.display()));
    }
    let program = mpirun().context("there is no mpirun or mpiexec")?;
    let libraries = if is_open_mpi(&program) { OPEN_MPI.to_vec() } else { MPICH.to_vec() };
    let (library, _) = Launcher { ranks: 1, variable: "", libraries }.library()?;
    Ok(format!("{}, with {}", program.display(), library.display()))
}

/// Runs so many copies of this process through a launcher, and gives their exit status; `None` where there is
/// nothing to launch.
pub fn relaunch(ranks: usize) -> Result<Option<u8>> {
    if let Some(Launcher { ranks: started, variable, .. }) = Launcher::find().filter(|found| found.ranks > 1) {
        ensure!(
            started == ranks,
            "--ranks is {ranks}, and the launcher started {started} ({variable}); leave --ranks out"
        );
        return Ok(None);
    }
    if ranks == 1 {
        return Ok(None);
    }
    let launcher =
        mpirun().with_context(|| format!("--ranks needs MPI, and there is no mpirun or mpiexec; {INSTALL}"))?;
    let mut command = Command::new(&launcher);
    if is_open_mpi(&launcher) {
        // By default it would pin each rank to one core, and refuse root and more ranks than cores.
        command.args(["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]);
    }
    command.args(["-n", &ranks.to_string()]).arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    supervise(&mut command, ranks, INSTALL).map(Some)
}
