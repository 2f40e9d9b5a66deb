//! Output arrays with marked words on both sides, to notice a plugin that writes outside one before that corrupts
//! the heap.

const FENCE: [u32; 64] = [0x7fc0_fe4c; 64];

pub struct Fenced(Vec<f32>);

impl Fenced {
    pub fn new(values: &[f32]) -> Self {
        let mut fenced = Self::zeros(values.len());
        fenced.values().copy_from_slice(values);
        fenced
    }

    pub fn zeros(count: usize) -> Self {
        let fence = FENCE.map(f32::from_bits);
        Self(fence.into_iter().chain(std::iter::repeat_n(0.0, count)).chain(fence).collect())
    }

    pub fn values(&mut self) -> &mut [f32] {
        let end = self.0.len() - FENCE.len();
        &mut self.0[FENCE.len()..end]
    }

    pub fn start(&mut self) -> *mut f32 {
        self.0.as_mut_ptr().wrapping_add(FENCE.len())
    }

    /// `None` if either fence was touched.
    pub fn finish(self) -> Option<Vec<f32>> {
        let Self(mut all) = self;
        let is_whole = [all.first_chunk()?, all.last_chunk()?].iter().all(|fence| fence.map(f32::to_bits) == FENCE);
        all.truncate(all.len() - FENCE.len());
        all.drain(..FENCE.len());
        is_whole.then_some(all)
    }
}
