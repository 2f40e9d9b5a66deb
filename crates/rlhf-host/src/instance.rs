//! A live plugin: its creation, state and end, and the host services that each call is given.

use std::ffi::{CString, c_char, c_void};
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use rlhf_core::{Report, abi};

use crate::crash::Suspect;
use crate::descriptor::text;
use crate::python::Object;
use crate::watch::Watch;
use crate::{Descriptor, Hung, Origin, suggestion};

pub struct Instance {
    descriptor: Descriptor,
    /// The value of each of the descriptor's parameters.
    values: Vec<String>,
    this: *mut c_void,
    /// In place of that, for a plugin in Python.
    object: Option<Object>,
    /// `None` unless it is from a shared library.
    suspect: Option<Suspect>,
    watch: Option<Watch>,
}

// SAFETY: `rlhf.h` lets calls come from any thread as long as they do not overlap, which `&mut self` ensures.
unsafe impl Send for Instance {}

/// What a plugin handed to the host during one call.
#[derive(Default)]
pub(crate) struct Replies {
    error: Option<String>,
    pub report: Report,
    written: Vec<u8>,
}

/// An error that a plugin meant to give.
#[derive(Debug)]
pub(crate) struct Refusal(pub String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

impl Instance {
    /// `params` override the plugin's defaults; a later one wins.
    pub fn create(descriptor: &Descriptor, params: &[(String, String)]) -> Result<Self> {
        let create = || {
            descriptor.check_usable()?;
            let values = param_values(descriptor, params)?;
            let strings = values.iter().map(|value| CString::new(value.as_str())).collect::<Result<Vec<_>, _>>()?;
            let pointers: Vec<*const c_char> = strings.iter().map(|value| value.as_ptr()).collect();
            let mut this = std::ptr::null_mut();
            let object =
                descriptor.class.as_ref().map(|class| Object::create(class, descriptor, &values)).transpose()?;
            let is_library = descriptor.origin != Origin::BuiltIn && object.is_none();
            let suspect = is_library.then(|| Suspect::new(format!("the {}", label(descriptor))));
            if let Some(create) = descriptor.table.create {
                // SAFETY: there is one string for each parameter, alive until the call returns.
                serve(suspect, |host| unsafe { create(host, pointers.as_ptr(), &mut this) })?;
            }
            anyhow::Ok(Self { descriptor: descriptor.clone(), values, this, object, suspect, watch: None })
        };
        create().with_context(|| format!("cannot start the {}", label(descriptor)))
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Whether it comes from a file.
    pub fn is_loaded(&self) -> bool {
        self.descriptor.origin != Origin::BuiltIn
    }

    /// From now on, a call of a loaded plugin that takes longer fails with [`Hung`](crate::Hung). `setting` is what
    /// the message says to raise.
    pub fn limit_calls(&mut self, limit: Duration, setting: &str) -> Result<()> {
        let label = label(&self.descriptor);
        let seconds = limit.as_secs_f64();
        let complaint = format!("the {label} timed out after {seconds} s ({setting}); mend it, or raise that");
        match &mut self.object {
            Some(object) => object.limit = (limit, complaint),
            None => self.watch = self.suspect.map(|_| Watch::start(limit, complaint)).transpose()?,
        }
        Ok(())
    }

    /// Every parameter with the value in force.
    pub fn params(&self) -> Vec<(String, String)> {
        self.descriptor.params.iter().map(|param| param.name.clone()).zip(self.values.iter().cloned()).collect()
    }

    pub fn save(&mut self) -> Result<Vec<u8>> {
        if let Some(state) = self.in_python(Object::save) {
            return state;
        }
        let Some(save) = self.descriptor.table.save else { return Ok(Vec::new()) };
        // SAFETY: the call takes nothing but the instance and the host.
        Ok(self.call(|this, host| unsafe { save(this, host) })?.written)
    }

    pub fn load(&mut self, state: &[u8]) -> Result<()> {
        if let Some(loaded) = self.in_python(|object| object.load(state)) {
            return loaded;
        }
        let Some(load) = self.descriptor.table.load else { return Ok(()) };
        // SAFETY: `state` is valid for its length.
        self.call(|this, host| unsafe { load(this, host, state.as_ptr(), state.len()) }).map(drop)
    }

    /// `None` for a plugin that is not in Python.
    pub(crate) fn in_python<T>(&mut self, call: impl FnOnce(&mut Object) -> Result<T>) -> Option<Result<T>> {
        let name = |error: Error| match error.is::<Hung>() {
            true => error,
            false => error.context(format!("the {} failed", label(&self.descriptor))),
        };
        self.object.as_mut().map(|object| call(object).map_err(name))
    }

    pub(crate) fn call(&mut self, function: impl FnOnce(*mut c_void, *const abi::Host) -> i32) -> Result<Replies> {
        let this = self.this;
        let suspect = self.suspect;
        let call = move || serve(suspect, |host| function(this, host));
        let replies = match &mut self.watch {
            Some(watch) => watch.run(call)?,
            None => call(),
        };
        replies.with_context(|| format!("the {} failed", label(&self.descriptor)))
    }

    pub(crate) fn failure(&self, cause: impl fmt::Display) -> Error {
        anyhow!("the {} failed: {cause}", label(&self.descriptor))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let Some(destroy) = self.descriptor.table.destroy else { return };
        // It is not called if it has hung, and nothing is lost if it hangs now.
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

/// Makes one call into a plugin, with a host table that collects its replies.
fn serve(suspect: Option<Suspect>, call: impl FnOnce(*const abi::Host) -> i32) -> Result<Replies> {
    let mut replies = Replies::default();
    let mut host = abi::Host::default();
    host.context = (&raw mut replies).cast();
    host.error = Some(on_error);
    host.metric = Some(on_metric);
    host.write = Some(on_write);
    let status = match suspect {
        Some(suspect) => suspect.during(|| call(&host)),
        None => call(&host),
    };
    match status {
        abi::OK => Ok(replies),
        status => match replies.error {
            // As `rlhf-core` words a caught panic.
            Some(panic) if panic.starts_with("it panicked") => bail!("{panic}"),
            Some(reason) => Err(Refusal(reason).into()),
            None => bail!("it returned {status} and gave no reason"),
        },
    }
}

/// # Safety
/// `host` is the table of a call that is still running on this thread, as `rlhf.h` requires.
unsafe fn replies<'a>(host: *const abi::Host) -> &'a mut Replies {
    // SAFETY: `serve` pointed the context at its `Replies`, and does not touch them during the call.
    unsafe { &mut *(*host).context.cast() }
}

unsafe extern "C" fn on_error(host: *const abi::Host, message: *const c_char) {
    // SAFETY: the plugin passes its call's table and a C string.
    unsafe { replies(host).error = Some(text(message)) }
}

unsafe extern "C" fn on_metric(host: *const abi::Host, name: *const c_char, value: f64) {
    // SAFETY: the plugin passes its call's table and a C string.
    unsafe { replies(host).report.add(&text(name), value) }
}

unsafe extern "C" fn on_write(host: *const abi::Host, bytes: *const u8, count: usize) {
    if count > 0 {
        // SAFETY: the plugin passes its call's table and `count` bytes.
        unsafe { replies(host).written.extend_from_slice(std::slice::from_raw_parts(bytes, count)) }
    }
}
