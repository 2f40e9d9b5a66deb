//! A plugin instance: its creation, saved state and destruction, and the host callbacks that each call receives.

use std::ffi::{CString, c_char, c_void};
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use rlhf_core::{Report, abi};

use crate::crash::CrashLabel;
use crate::descriptor::read_c_string;
use crate::errors::PluginError;
use crate::python::PythonPlugin;
use crate::watchdog::Watchdog;
use crate::{Descriptor, PluginOrigin, PluginTimeout, suggestion};

/// An instance of a plugin. The calls that are specific to each kind are in `calls.rs`, `curriculum.rs` and
/// `parallel.rs`.
pub struct Instance {
    descriptor: Descriptor,
    /// The value of each of the descriptor's parameters.
    values: Vec<String>,
    /// The pointer that a native plugin's `create` returned, which is passed back to it as `self`.
    this: *mut c_void,
    /// This is set only for a Python plugin.
    python: Option<PythonPlugin>,
    /// This is set only for a plugin from a shared library.
    crash_label: Option<CrashLabel>,
    /// This is set once a plugin from a shared library has been given a timeout.
    watchdog: Option<Watchdog>,
}

// SAFETY: `rlhf.h` lets calls come from any thread as long as they do not overlap, which `&mut self` ensures.
unsafe impl Send for Instance {}

/// What a plugin passed to the host's callbacks during one call.
#[derive(Default)]
pub(crate) struct CallOutput {
    error: Option<String>,
    pub report: Report,
    pub written: Vec<u8>,
}

impl Instance {
    /// Creates an instance. `params` override the plugin's defaults, and if a key is repeated its last value is used.
    pub fn create(descriptor: &Descriptor, params: &[(String, String)]) -> Result<Self> {
        let create = || {
            descriptor.check_usable()?;
            let values = param_values(descriptor, params)?;
            let strings = values.iter().map(|value| CString::new(value.as_str())).collect::<Result<Vec<_>, _>>()?;
            let pointers: Vec<*const c_char> = strings.iter().map(|value| value.as_ptr()).collect();
            let mut this = std::ptr::null_mut();
            let python = match &descriptor.class {
                Some(class) => Some(PythonPlugin::create(class, descriptor, &values)?),
                None => None,
            };
            let is_library = descriptor.origin != PluginOrigin::BuiltIn && python.is_none();
            let crash_label = is_library.then(|| CrashLabel::new(format!("the {}", label(descriptor))));
            if let Some(create) = descriptor.table.create {
                // SAFETY: there is one string for each parameter, alive until the call returns.
                call_with_host(crash_label, |host| unsafe { create(host, pointers.as_ptr(), &mut this) })?;
            }
            anyhow::Ok(Self { descriptor: descriptor.clone(), values, this, python, crash_label, watchdog: None })
        };
        create().with_context(|| format!("cannot start the {}", label(descriptor)))
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Returns whether the plugin comes from a file, as opposed to being built in.
    pub fn is_from_file(&self) -> bool {
        self.descriptor.origin != PluginOrigin::BuiltIn
    }

    /// Makes each later call fail with [`PluginTimeout`] if it takes longer than `limit`. The error tells the user to
    /// raise `setting`. Built-in plugins have no timeout.
    pub fn set_timeout(&mut self, limit: Duration, setting: &str) -> Result<()> {
        let label = label(&self.descriptor);
        let seconds = limit.as_secs_f64();
        let timeout_error =
            format!("the {label} timed out after {seconds} s ({setting}); fix the plugin, or raise that setting");
        if let Some(python) = &mut self.python {
            python.set_timeout(limit, timeout_error);
        } else if self.crash_label.is_some() {
            self.watchdog = Some(Watchdog::start(limit, timeout_error)?);
        }
        Ok(())
    }

    /// Seeds a Python plugin's random numbers from `step`, in place of its floating-point inputs. It is for a plugin
    /// that is called once in each step.
    pub fn set_step(&mut self, step: usize) {
        if let Some(python) = &mut self.python {
            python.step = Some(step);
        }
    }

    /// Returns the name and value of every parameter, including those left at their defaults.
    pub fn params(&self) -> Vec<(String, String)> {
        self.descriptor.params.iter().map(|param| param.name.clone()).zip(self.values.iter().cloned()).collect()
    }

    pub fn save(&mut self) -> Result<Vec<u8>> {
        if let Some(state) = self.call_python(PythonPlugin::save) {
            return state;
        }
        let Some(save) = self.descriptor.table.save else { return Ok(Vec::new()) };
        // SAFETY: the call takes nothing but the instance and the host.
        Ok(self.call(|this, host| unsafe { save(this, host) })?.written)
    }

    pub fn load(&mut self, state: &[u8]) -> Result<()> {
        if let Some(loaded) = self.call_python(|python| python.load(state)) {
            return loaded;
        }
        let Some(load) = self.descriptor.table.load else { return Ok(()) };
        // SAFETY: `state` is valid for its length.
        self.call(|this, host| unsafe { load(this, host, state.as_ptr(), state.len()) }).map(drop)
    }

    /// Runs `call` on a Python plugin, and adds the plugin's name to any error. Returns `None` for a native plugin.
    pub(crate) fn call_python<T>(&mut self, call: impl FnOnce(&mut PythonPlugin) -> Result<T>) -> Option<Result<T>> {
        let result = call(self.python.as_mut()?);
        Some(match result {
            // A timeout's message already names the plugin.
            Err(error) if error.is::<PluginTimeout>() => Err(error),
            result => result.with_context(|| format!("the {} failed", label(&self.descriptor))),
        })
    }

    /// Calls a native plugin. `function` receives the instance pointer and the host callbacks, and returns the plugin's
    /// status code.
    pub(crate) fn call(&mut self, function: impl FnOnce(*mut c_void, *const abi::Host) -> i32) -> Result<CallOutput> {
        let this = self.this;
        let crash_label = self.crash_label;
        let call = move || call_with_host(crash_label, |host| function(this, host));
        let output = match &mut self.watchdog {
            Some(watchdog) => watchdog.run(call)?,
            None => call(),
        };
        output.with_context(|| format!("the {} failed", label(&self.descriptor)))
    }

    /// Returns an error that names this plugin, for an invalid output.
    pub(crate) fn failure(&self, cause: impl fmt::Display) -> Error {
        anyhow!("the {} failed: {cause}", label(&self.descriptor))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let Some(destroy) = self.descriptor.table.destroy else { return };
        // The watchdog skips this call if an earlier one timed out. If this one times out, nothing is lost.
        let _ = self.call(|this, _| {
            // SAFETY: `create` succeeded, and no call follows.
            unsafe { destroy(this) };
            abi::OK
        });
    }
}

fn label(plugin: &Descriptor) -> String {
    format!("{} plugin `{}` ({})", plugin.kind, plugin.name, plugin.origin)
}

/// Returns one value for each of the plugin's parameters: the given one, or else the default.
fn param_values(descriptor: &Descriptor, given: &[(String, String)]) -> Result<Vec<String>> {
    let names: Vec<&str> = descriptor.params.iter().map(|param| param.name.as_str()).collect();
    let mut values: Vec<String> = descriptor.params.iter().map(|param| param.default.clone()).collect();
    for (key, value) in given {
        let Some(index) = names.iter().position(|name| name == key) else {
            let known = if names.is_empty() { "no parameters".into() } else { names.join(", ") };
            bail!("it has no parameter `{key}` (it takes {known}){}", suggestion(key, names));
        };
        values[index].clone_from(value);
    }
    Ok(values)
}

/// Makes one call into a native plugin, with host callbacks that collect its error, metrics and saved state.
fn call_with_host(crash_label: Option<CrashLabel>, call: impl FnOnce(*const abi::Host) -> i32) -> Result<CallOutput> {
    let mut output = CallOutput::default();
    let mut host = abi::Host::default();
    host.context = (&raw mut output).cast();
    host.error = Some(on_error);
    host.metric = Some(on_metric);
    host.write = Some(on_write);
    let status = match crash_label {
        Some(crash_label) => crash_label.during(|| call(&host)),
        None => call(&host),
    };
    match status {
        abi::OK => Ok(output),
        status => match output.error {
            // `rlhf-core` starts the message of a caught panic with these words.
            Some(panic) if panic.starts_with("it panicked") => bail!("{panic}"),
            Some(reason) => Err(PluginError(reason).into()),
            None => bail!("it returned {status} and gave no reason"),
        },
    }
}

/// # Safety
/// `host` must belong to a call that is still running on this thread, as `rlhf.h` requires.
unsafe fn call_output<'a>(host: *const abi::Host) -> &'a mut CallOutput {
    // SAFETY: `call_with_host` pointed the context at its `CallOutput`, and does not touch it during the call.
    unsafe { &mut *(*host).context.cast() }
}

unsafe extern "C" fn on_error(host: *const abi::Host, message: *const c_char) {
    // SAFETY: the plugin passes its call's `host` and a C string.
    unsafe { call_output(host).error = Some(read_c_string(message)) }
}

unsafe extern "C" fn on_metric(host: *const abi::Host, name: *const c_char, value: f64) {
    // SAFETY: the plugin passes its call's `host` and a C string.
    unsafe { call_output(host).report.add(&read_c_string(name), value) }
}

unsafe extern "C" fn on_write(host: *const abi::Host, bytes: *const u8, count: usize) {
    if count > 0 {
        // SAFETY: the plugin passes its call's `host` and `count` bytes.
        unsafe { call_output(host).written.extend_from_slice(std::slice::from_raw_parts(bytes, count)) }
    }
}
