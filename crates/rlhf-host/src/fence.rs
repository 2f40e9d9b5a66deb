//! Output arrays with marked words on both sides, to notice a plugin that writes outside one before that corrupts
//! the heap.

const FENCE: [u32; 64] = [0x7fc0_fe4c; 64];

pub struct Fenced(Vec<f32>);

impl Fenced {
    pub fn new(values: &[f32]) -> Self {
        let fence = FENCE.map(f32::from_bits);
        Self([&fence, values, &fence].concat())
    }

    pub fn zeros(count: usize) -> Self {
        Self::new(&vec![0.0; count])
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
        let (before, rest) = self.0.split_first_chunk()?;
        let (values, after) = rest.split_last_chunk()?;
        (before.map(f32::to_bits) == FENCE && after.map(f32::to_bits) == FENCE).then(|| values.to_vec())
    }
}
