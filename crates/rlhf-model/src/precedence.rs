//! On the CPU, sampling ahead and training share the cores. Sampling goes first, so that an episode's tools start early
//! and training fills the time that they take.

use std::sync::{Condvar, Mutex, PoisonError};

/// The engines that have it. The cores are the process's, and so is this.
static HOLDERS: Mutex<usize> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// While one exists, [`give_way`] waits.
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

pub(crate) fn give_way() {
    drop(RELEASED.wait_while(HOLDERS.lock().unwrap_or_else(PoisonError::into_inner), |holders| *holders > 0));
}
