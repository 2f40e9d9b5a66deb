//! Detects the MPI launcher that started this process, loads the matching library, and starts a launcher for `--ranks`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::process::{end_with_this_process, supervise};

const LIBRARY_VARIABLE: &str = "RLHF_MPI_LIBRARY";
const UCX_DEBUG_SIGNAL: &str = "UCX_DEBUG_SIGNO";
const OPEN_MPI: [&str; 2] = ["libmpi.so.40", "libmpi.40.dylib"];
const MPICH: [&str; 4] = ["libmpich.so.12", "libmpi.so.12", "libmpi_cray.so.12", "libmpi.12.dylib"];
const INSTALL_ADVICE: &str =
    "install MPICH or Open MPI, as with `apt install mpich` or `conda install -c conda-forge mpich`";

/// The launcher (`mpirun`, `mpiexec` or `srun`) that started this process.
pub(crate) struct Launcher {
    pub ranks: usize,
    /// The environment variable that gave the number of ranks.
    pub variable: &'static str,
    /// The file names of the MPI libraries that can work with this launcher, in order of preference.
    libraries: Vec<&'static str>,
}

impl Launcher {
    /// Detects the launcher from the environment. Returns `None` if this process was started directly.
    pub fn find() -> Option<Self> {
        let mpich_first = [&MPICH[..], &OPEN_MPI].concat();
        // Slurm's PMIx plugin, which is the one that Open MPI uses, does not set PMI_SIZE.
        let open_mpi_first = [&OPEN_MPI[..], &MPICH].concat();
        Self::from_variable("OMPI_COMM_WORLD_SIZE", OPEN_MPI.to_vec())
            .or_else(|| Self::from_variable("PMI_SIZE", mpich_first))
            .or_else(|| Self::from_variable("SLURM_STEP_NUM_TASKS", open_mpi_first))
    }

    fn from_variable(variable: &'static str, libraries: Vec<&'static str>) -> Option<Self> {
        let ranks = std::env::var(variable).ok()?.parse().ok()?;
        Some(Self { ranks, variable, libraries })
    }

    /// Loads the MPI library, and returns it with its path.
    pub fn library(&self) -> Result<(PathBuf, Library)> {
        let candidates = self.library_candidates();
        for path in &candidates {
            if let Some(library) = open(path) {
                return Ok((path.clone(), library));
            }
        }
        let tried = if let [only] = &candidates[..] { only.display().to_string() } else { self.libraries.join(", ") };
        bail!("cannot load an MPI library ({tried}); {INSTALL_ADVICE}, or set {LIBRARY_VARIABLE} to its path")
    }

    /// The paths to try, in order. The launcher's own installation comes first, because a library from another
    /// installation may not work with it.
    fn library_candidates(&self) -> Vec<PathBuf> {
        if let Some(path) = std::env::var_os(LIBRARY_VARIABLE) {
            return vec![path.into()];
        }
        let lib_folder = |program: PathBuf| Some(program.parent()?.parent()?.join("lib"));
        let launcher_program = rlhf_process::executable_of(std::os::unix::process::parent_id());
        let mut folders = Vec::new();
        folders.extend(launcher_program.and_then(lib_folder));
        // A bare file name makes the dynamic loader use its own search path.
        folders.push(PathBuf::new());
        folders.extend(find_on_path("mpirun").and_then(lib_folder));
        folders.iter().flat_map(|folder| self.libraries.iter().map(|name| folder.join(name))).collect()
    }
}

#[allow(unsafe_code)]
fn open(path: &Path) -> Option<Library> {
    // SAFETY: this is the user's MPI library, and it is never unloaded. Open MPI's plugins need its symbols to be
    // global.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.ok()
}

fn find_on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

fn find_mpirun() -> Option<PathBuf> {
    std::env::var_os("RLHF_MPIRUN").map(PathBuf::from).or(find_on_path("mpirun")).or(find_on_path("mpiexec"))
}

fn is_open_mpi(launcher: &Path) -> bool {
    let Ok(output) = end_with_this_process(Command::new(launcher).arg("--version")).output() else { return false };
    let version = String::from_utf8_lossy(&output.stdout);
    version.contains("Open MPI") || version.contains("OpenRTE")
}

/// Describes the launcher that started this process or that `--ranks` would use, and the library that goes with it.
pub fn find_mpi() -> Result<String> {
    if let Some(launcher) = Launcher::find() {
        return Ok(format!("{} ranks, with {}", launcher.ranks, launcher.library()?.0.display()));
    }
    let program = find_mpirun().context("there is no mpirun or mpiexec")?;
    let libraries = if is_open_mpi(&program) { OPEN_MPI.to_vec() } else { MPICH.to_vec() };
    let (library, _) = Launcher { ranks: 1, variable: "", libraries }.library()?;
    Ok(format!("{}, with {}", program.display(), library.display()))
}

/// Runs `ranks` copies of this command under an MPI launcher, and returns their exit status. Returns `None` if there is
/// nothing to launch, because `ranks` is 1 or a launcher has already started this process.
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
    let launcher = find_mpirun()
        .with_context(|| format!("--ranks needs MPI, and there is no mpirun or mpiexec; {INSTALL_ADVICE}"))?;
    let mut command = Command::new(&launcher);
    if is_open_mpi(&launcher) {
        // By default, Open MPI pins each rank to one core, and refuses to run as root or with more ranks than cores.
        command.args(["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]);
    }
    // UCX, which MPI libraries load, would otherwise catch SIGHUP as a request for debugging output.
    if std::env::var_os(UCX_DEBUG_SIGNAL).is_none() {
        command.env(UCX_DEBUG_SIGNAL, "0");
    }
    command.args(["-n", &ranks.to_string()]).arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    supervise(&mut command, ranks, INSTALL_ADVICE).map(Some)
}
