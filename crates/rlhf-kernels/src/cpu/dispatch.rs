//! The choice of instruction set, under a name that a profiler shows.
//!
//! Code gains the chosen instructions only where it is inlined into [`vectorized`], [`dispatch`] or
//! [`dispatch_tiled`], hence each `#[inline(always)]`.

use pulp::{Arch, Simd, WithSimd};

/// The functions that a kernel is inlined into. pulp's own would give all kernels one symbol.
pub trait Site: Copy + Send + Sync {
    /// # Safety
    /// None beyond having `simd`, which proves the instructions.
    #[cfg(target_arch = "x86_64")]
    unsafe fn avx512<Op: WithSimd>(simd: pulp::x86::V4, op: Op) -> Op::Output;

    /// # Safety
    /// As for `avx512`.
    #[cfg(target_arch = "x86_64")]
    unsafe fn avx2<Op: WithSimd>(simd: pulp::x86::V3, op: Op) -> Op::Output;

    fn baseline<S: Simd, Op: WithSimd>(simd: S, op: Op) -> Op::Output;
}

/// A [`Site`] whose symbols begin with the path of the function that this is written in.
macro_rules! here {
    () => {{
        #[derive(Clone, Copy)]
        struct Kernel;
        impl $crate::cpu::dispatch::Site for Kernel {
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

#[inline(always)]
pub fn dispatch<At: Site, Op: WithSimd>(_: At, op: Op) -> Op::Output {
    #[cfg(test)]
    match EMULATED.get() {
        Some(Emulated::FourLanes) => return At::baseline(pulp::Scalar128b, op),
        Some(Emulated::SixteenLanes) => return At::baseline(pulp::Scalar512b, op),
        None => {}
    }
    match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: pulp has found every feature that the function enables.
        Arch::V4(simd) => unsafe { At::avx512(simd, op) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as above.
        Arch::V3(simd) => unsafe { At::avx2(simd, op) },
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(simd) => At::baseline(simd, op),
        _ => At::baseline(pulp::Scalar, op),
    }
}

/// Runs a closure, which must be `#[inline(always)]`, with the chosen instructions.
///
/// The bound makes the closure a true `FnOnce`. Any other is called through a shim that is not inlined.
#[inline(always)]
pub fn vectorized<R>(site: impl Site, work: impl FnOnce() -> R) -> R {
    dispatch(site, work)
}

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

/// The floats in a vector, and the vectors across a tile: 4 where there are 32 registers, else 2.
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

/// Work on tiles that are `V` vectors wide.
pub trait Tiled {
    fn run<S: Simd, const V: usize>(self, simd: S);
}

/// Runs `work` with tiles of 1, 2 or 4 `vectors`.
pub fn dispatch_tiled(site: impl Site, vectors: usize, work: impl Tiled) {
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

/// Vector widths that tests run in software, to cover the tilings of NEON and AVX-512 on any machine.
#[cfg(test)]
#[derive(Clone, Copy, Debug)]
pub enum Emulated {
    FourLanes,
    SixteenLanes,
}

#[cfg(test)]
thread_local!(static EMULATED: std::cell::Cell<Option<Emulated>> = const { std::cell::Cell::new(None) });

/// Sets the width for this thread.
#[cfg(test)]
pub fn emulate(width: Option<Emulated>) {
    EMULATED.set(width);
}
