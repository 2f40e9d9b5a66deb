//! The built-in curricula.

mod pass_rate;
mod replay;

rlhf_core::export_plugins!(curriculum: pass_rate::PassRate, curriculum: replay::Replay);

/// Takes one number from the front of a saved state.
fn take_number(state: &mut &[u8]) -> rlhf_core::Result<u64> {
    let (number, rest) = state.split_first_chunk().ok_or("its saved state is cut short")?;
    *state = rest;
    Ok(u64::from_le_bytes(*number))
}
