//! Finds a Python interpreter and starts it.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};

use crate::inspect::current_executable;

/// The environment variable that names the interpreter when no setting does.
pub const PYTHON_VARIABLE: &str = "RLHF_PYTHON";
/// The wheel installs this script beside the binary. It starts the interpreter that pip installed the wheel for.
const WHEEL_LAUNCHER: &str = "rlhf-python";

/// Returns the interpreters to try, in order. `configured` is the one that a setting names.
pub fn interpreter_candidates(configured: Option<&str>) -> Vec<OsString> {
    if let Some(python) = configured {
        return vec![python.into()];
    }
    if let Some(python) = std::env::var_os(PYTHON_VARIABLE)
        && !python.is_empty()
    {
        return vec![python];
    }
    if let Ok(executable) = current_executable() {
        let launcher = executable.with_file_name(WHEEL_LAUNCHER);
        if launcher.exists() {
            return vec![launcher.into()];
        }
    }
    vec!["python3".into(), "python".into()]
}

/// Starts Python with `start.py`, which reads `program_bytes` bytes of modules from standard input and runs them.
pub(super) fn spawn(python: Option<&str>, program_bytes: usize, hidden_variables: &[String]) -> Result<Child> {
    let candidates = interpreter_candidates(python);
    for interpreter in &candidates {
        let mut command = Command::new(interpreter);
        command.args(["-B", "-c", include_str!("start.py"), &program_bytes.to_string()]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        for name in hidden_variables {
            command.env_remove(name);
        }
        set_child_environment(&mut command);
        // A process group of its own can be killed as a whole, and does not receive the terminal's Ctrl-C.
        command.process_group(0);
        match command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            spawned => return spawned.with_context(|| format!("cannot start {}", interpreter.display())),
        }
    }
    bail!("{} was not found", candidates.join(" or ".as_ref()).display())
}

/// Sets up the environment of a process that runs users' code. Python's hash seed is fixed, so that the order of sets
/// is deterministic, and requests to 127.0.0.1 bypass any proxy.
pub fn set_child_environment(command: &mut Command) {
    let hash_seed = std::env::var_os("PYTHONHASHSEED").unwrap_or("0".into());
    command.env("PYTHONHASHSEED", hash_seed);

    let inherited = std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).unwrap_or_default();
    let no_proxy = if inherited == "*" { inherited } else { format!("127.0.0.1,{inherited}") };
    let no_proxy = no_proxy.trim_end_matches(',');
    command.env("no_proxy", no_proxy).env("NO_PROXY", no_proxy);
}
