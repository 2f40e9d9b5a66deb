//! Output buffers with canary values on both sides. They detect a plugin that writes just out of bounds, and keep that
//! write from corrupting the heap.

/// The bits that surround each buffer. As floats they are NaNs with an unusual payload.
const CANARY: [u32; 64] = [0x7fc0_fe4c; 64];

pub struct CanaryBuffer(Vec<f32>);

impl CanaryBuffer {
    pub fn new(values: &[f32]) -> Self {
        let mut buffer = Self::zeros(values.len());
        buffer.values().copy_from_slice(values);
        buffer
    }

    pub fn zeros(count: usize) -> Self {
        let canary = CANARY.map(f32::from_bits);
        Self(canary.into_iter().chain(std::iter::repeat_n(0.0, count)).chain(canary).collect())
    }

    /// Returns the part between the canaries.
    pub fn values(&mut self) -> &mut [f32] {
        let end = self.0.len() - CANARY.len();
        &mut self.0[CANARY.len()..end]
    }

    /// Returns the pointer to give to the plugin, which points just after the leading canary.
    pub fn as_mut_ptr(&mut self) -> *mut f32 {
        self.0.as_mut_ptr().wrapping_add(CANARY.len())
    }

    /// Returns the values, or `None` if either canary was overwritten.
    pub fn finish(self) -> Option<Vec<f32>> {
        let Self(mut all) = self;
        let is_intact = [all.first_chunk()?, all.last_chunk()?].iter().all(|canary| canary.map(f32::to_bits) == CANARY);
        all.truncate(all.len() - CANARY.len());
        all.drain(..CANARY.len());
        is_intact.then_some(all)
    }
}
