//! Run-time selection of the instruction set (AVX-512, AVX2 or NEON).
//!
//! Code uses the selected instructions only if it is inlined into [`vectorized`], [`dispatch`] or [`dispatch_tiled`].
//! That is why the kernels and their closures are marked `#[inline(always)]`.

use pulp::{Arch, Simd, WithSimd};

/// One function for each instruction set, into which a kernel is inlined. [`here!`] defines a new set at each call
/// site, so that a profiler can tell kernels apart. pulp's own dispatch gives all kernels the same symbol.
pub trait CallSite: Copy + Send + Sync {
    /// # Safety
    /// The CPU must support the instructions, which the `simd` token proves.
    #[cfg(target_arch = "x86_64")]
    unsafe fn avx512<Op: WithSimd>(simd: pulp::x86::V4, op: Op) -> Op::Output;

    /// # Safety
    /// The CPU must support the instructions, which the `simd` token proves.
    #[cfg(target_arch = "x86_64")]
    unsafe fn avx2<Op: WithSimd>(simd: pulp::x86::V3, op: Op) -> Op::Output;

    fn baseline<S: Simd, Op: WithSimd>(simd: S, op: Op) -> Op::Output;
}

/// Creates a [`CallSite`] whose symbols start with the path of the enclosing function.
macro_rules! here {
    () => {{
        #[derive(Clone, Copy)]
        struct Kernel;
        impl $crate::cpu::dispatch::CallSite for Kernel {
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
            unsafe fn avx512<Op: pulp::WithSimd>(simd: pulp::x86::V4, op: Op) -> Op::Output {
                op.with_simd(simd)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
            unsafe fn avx2<Op: pulp::WithSimd>(simd: pulp::x86::V3, op: Op) -> Op::Output {
                op.with_simd(simd)
            }

            #[inline(never)]
            fn baseline<S: pulp::Simd, Op: pulp::WithSimd>(simd: S, op: Op) -> Op::Output {
                op.with_simd(simd)
            }
        }
        Kernel
    }};
}
pub(super) use here;

/// Runs `op` with the best instruction set that this CPU has.
#[inline(always)]
pub fn dispatch<Site: CallSite, Op: WithSimd>(_: Site, op: Op) -> Op::Output {
    #[cfg(test)]
    match EMULATED.get() {
        Some(Emulated::Neon) => return Site::baseline(pulp::Scalar128b, op),
        Some(Emulated::Avx2) => {
            #[cfg(target_arch = "x86_64")]
            if let Some(simd) = pulp::x86::V3::try_new() {
                // SAFETY: pulp has detected every feature that the function enables.
                return unsafe { Site::avx2(simd, op) };
            }
        }
        Some(Emulated::Avx512) => return Site::baseline(pulp::Scalar512b, op),
        None => {}
    }
    match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: pulp has detected every feature that the function enables.
        Arch::V4(simd) => unsafe { Site::avx512(simd, op) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: pulp has detected every feature that the function enables.
        Arch::V3(simd) => unsafe { Site::avx2(simd, op) },
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(simd) => Site::baseline(simd, op),
        _ => Site::baseline(pulp::Scalar, op),
    }
}

/// Runs a closure with the selected instruction set. The closure must be marked `#[inline(always)]`.
///
/// The bound must stay `FnOnce`. Any other kind of closure is called through a shim that is not inlined.
#[inline(always)]
pub fn vectorized<R>(site: impl CallSite, work: impl FnOnce() -> R) -> R {
    dispatch(site, work)
}

/// Returns the token for AVX-512's intrinsics, if that is the instruction set `S`. The test costs nothing at run time.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn as_avx512<S: Simd>(simd: S) -> Option<pulp::x86::V4> {
    (&simd as &dyn std::any::Any).downcast_ref().copied()
}

/// Returns the token for AVX2's intrinsics, if that is the instruction set `S`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn as_avx2<S: Simd>(simd: S) -> Option<pulp::x86::V3> {
    (&simd as &dyn std::any::Any).downcast_ref().copied()
}

/// The name of the selected instruction set.
pub fn instruction_set() -> &'static str {
    struct Name;
    impl WithSimd for Name {
        type Output = &'static str;

        fn with_simd<S: Simd>(self, _: S) -> &'static str {
            match S::F32_LANES {
                16 => "AVX-512",
                8 => "AVX2",
                4 => "NEON",
                _ => "no SIMD",
            }
        }
    }
    dispatch(here!(), Name)
}

/// Returns `(lanes, vectors)`: the floats in one SIMD vector, and the vectors across one register tile. A tile is 4
/// vectors wide if the CPU has 32 vector registers, and 2 otherwise.
pub fn vector_shape() -> (usize, usize) {
    struct Shape;
    impl WithSimd for Shape {
        type Output = (usize, usize);

        fn with_simd<S: Simd>(self, _: S) -> (usize, usize) {
            (S::F32_LANES, if S::F32_LANES == 8 { 2 } else { 4 })
        }
    }
    dispatch(here!(), Shape)
}

/// A task that works on register tiles that are `V` vectors wide.
pub trait Tiled {
    fn run<S: Simd, const V: usize>(self, simd: S);
}

/// Runs `work` with the selected instruction set, on tiles that are 1, 2 or 4 `vectors` wide.
pub fn dispatch_tiled(site: impl CallSite, vectors: usize, work: impl Tiled) {
    struct Width<T, const V: usize>(T);
    impl<T: Tiled, const V: usize> WithSimd for Width<T, V> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            self.0.run::<S, V>(simd);
        }
    }
    match vectors {
        1 => dispatch(site, Width::<_, 1>(work)),
        2 => dispatch(site, Width::<_, 2>(work)),
        _ => dispatch(site, Width::<_, 4>(work)),
    }
}

/// Vector widths that tests emulate in software, to cover the tilings of NEON and AVX-512 on any CPU.
#[cfg(test)]
#[derive(Clone, Copy, Debug)]
pub enum Emulated {
    Neon,
    /// This one uses the real instructions, if the CPU has them.
    Avx2,
    Avx512,
}

#[cfg(test)]
thread_local!(static EMULATED: std::cell::Cell<Option<Emulated>> = const { std::cell::Cell::new(None) });

/// Makes this thread emulate a vector width, or use the real one if `width` is `None`.
#[cfg(test)]
pub fn emulate(width: Option<Emulated>) {
    EMULATED.set(width);
}
