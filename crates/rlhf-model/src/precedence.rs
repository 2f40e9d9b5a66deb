//! Gives sampling priority over training on the CPU.
//!
//! With asynchronous rollouts, sampling and training share the cores. Sampling goes first, so that an episode's tool
//! calls start early and training fills the time that they take.

use std::sync::{Condvar, Mutex, PoisonError};

/// The number of engines that have priority. It is global because the cores belong to the whole process.
static HOLDERS: Mutex<usize> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// A guard that makes [`yield_to_sampler`] wait for as long as it exists.
pub(crate) struct Precedence(());

impl Precedence {
    pub fn take() -> Self {
        *HOLDERS.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        Self(())
    }
}

impl Drop for Precedence {
    fn drop(&mut self) {
        *HOLDERS.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
        RELEASED.notify_all();
    }
}

/// Blocks until no engine has priority.
pub(crate) fn yield_to_sampler() {
    drop(RELEASED.wait_while(HOLDERS.lock().unwrap_or_else(PoisonError::into_inner), |holders| *holders > 0));
}
