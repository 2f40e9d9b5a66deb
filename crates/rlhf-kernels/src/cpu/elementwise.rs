//! Operations that make one pass over their data.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::memory::{GRAIN, for_rows, from_rows, read, widen, with_elements, write};
use super::simd::{exp, sum};
use crate::require;
use crate::{Activation, AdamStep, Rotation};

#[inline(always)]
pub fn add_to(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

pub fn add(x: &Tensor, y: &Tensor) -> Result<()> {
    let width = x.dim(1)?;
    require!(y.dims() == x.dims() || y.dims() == [width]);
    let (stride, y) = (if y.rank() == 1 { 0 } else { width }, read(y)?);
    let y = &y[..];
    write(x, |x| {
        for_rows(
            here!(),
            x,
            width,
            #[inline(always)]
            |row, x| add_to(x, &y[row * stride..]),
        );
        Ok(())
    })
}

pub fn gather(table: &Tensor, rows: &[u32]) -> Result<Tensor> {
    let (height, width) = table.dims2()?;
    require!(table.is_contiguous() && rows.iter().all(|&row| (row as usize) < height));
    with_elements!(table, |table| from_rows(
        here!(),
        (rows.len(), width),
        width,
        #[inline(always)]
        |index, out| widen(&table[rows[index] as usize * width..], out)
    ))
}

pub fn scatter(table: &Tensor, rows: &[u32], x: &Tensor, combine: impl Fn(&mut [f32], &[f32])) -> Result<()> {
    let (height, width) = table.dims2()?;
    require!(x.dims() == [rows.len(), width] && rows.iter().all(|&row| (row as usize) < height));
    let x = read(x)?;
    write(table, |table| {
        for (&row, x) in rows.iter().zip(x.chunks_exact(width)) {
            combine(&mut table[row as usize * width..][..width], x);
        }
        Ok(())
    })
}

pub fn rotation(frequencies: &Tensor, positions: &[u32]) -> Result<Rotation> {
    let (half, device) = (read(frequencies)?, frequencies.device());
    let angles = positions.iter().flat_map(|&position| half.iter().map(move |frequency| position as f32 * frequency));
    let (sin, cos): (Vec<f32>, Vec<f32>) = angles.map(f32::sin_cos).unzip();
    let shape = (positions.len(), half.len());
    Ok(Rotation { cos: Tensor::from_vec(cos, shape, device)?, sin: Tensor::from_vec(sin, shape, device)? })
}

pub fn rotate(x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
    let ((tokens, width), half) = (x.dims2()?, rotation.cos.dim(1)?);
    require!(rotation.cos.dim(0)? == tokens && width.is_multiple_of(2 * half));
    let (cos, sin, direction) = (read(&rotation.cos)?, read(&rotation.sin)?, if inverse { -1.0 } else { 1.0 });
    let (cos, sin) = (&cos[..], &sin[..]);
    write(x, |x| {
        for_rows(
            here!(),
            x,
            width,
            #[inline(always)]
            |token, row| {
                for head in row.chunks_exact_mut(2 * half) {
                    let (first, second) = head.split_at_mut(half);
                    let angles = cos[token * half..].iter().zip(&sin[token * half..]);
                    for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                        let sin = sin * direction;
                        (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
                    }
                }
            },
        );
        Ok(())
    })
}

/// The activation and its slope, from [`Activation::coefficients`].
#[inline(always)]
fn activation_at(x: f32, (a, b): (f32, f32)) -> (f32, f32) {
    let sigmoid = 1.0 / (1.0 + exp(-x * (a + b * x * x)));
    (x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid) * (a + 3.0 * b * x * x)))
}

pub fn activate(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    require!(up.is_none_or(|up| up.dims() == input.dims()));
    let (x, up, width) = (read(input)?, up.map(read).transpose()?, input.dim(1)?);
    let (x, up, coefficients) = (&x[..], up.as_deref(), activation.coefficients());
    from_rows(
        here!(),
        input.shape(),
        width,
        #[inline(always)]
        |row, out| {
            for (out, &x) in out.iter_mut().zip(&x[row * width..]) {
                *out = activation_at(x, coefficients).0;
            }
            for (out, up) in out.iter_mut().zip(up.map_or(&[][..], |up| &up[row * width..])) {
                *out *= up;
            }
        },
    )
}

pub fn activate_backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    require!(d.dims() == x.dims() && up.is_none_or(|up| up.dims() == x.dims()));
    let (x, coefficients) = (read(x)?, activation.coefficients());
    let x = &x[..];
    write(d, |d| match up {
        None => {
            for_rows(
                here!(),
                d,
                GRAIN,
                #[inline(always)]
                |chunk, d| {
                    for (d, &x) in d.iter_mut().zip(&x[chunk * GRAIN..]) {
                        *d *= activation_at(x, coefficients).1;
                    }
                },
            );
            Ok(())
        }
        Some(up) => write(up, |up| {
            (d.par_chunks_mut(GRAIN), up.par_chunks_mut(GRAIN), x.par_chunks(GRAIN)).into_par_iter().for_each(
                |(d, up, x)| {
                    vectorized(
                        here!(),
                        #[inline(always)]
                        || {
                            for ((d, up), &x) in d.iter_mut().zip(up).zip(x) {
                                let (value, slope) = activation_at(x, coefficients);
                                (*d, *up) = (*d * *up * slope, *d * value);
                            }
                        },
                    );
                },
            );
            Ok(())
        }),
    })
}

pub fn sum_squares(x: &Tensor) -> Result<f64> {
    let x = read(x)?;
    let chunks: Vec<f32> = x
        .par_chunks(GRAIN)
        .map(|x| {
            vectorized(
                here!(),
                #[inline(always)]
                || sum(x, |x| x * x),
            )
        })
        .collect();
    Ok(chunks.into_iter().map(f64::from).sum())
}

pub fn adamw(weight: &Tensor, gradient: &Tensor, [m, v]: &[Tensor; 2], step: &AdamStep) -> Result<()> {
    require!([gradient, m, v].iter().all(|other| other.dims() == weight.dims()));
    let gradient = read(gradient)?;
    let [scale, m_share, v_share, v_scale, epsilon, decay, rate] = step.factors();
    let update = |(weight, m, v, gradient): (&mut [f32], &mut [f32], &mut [f32], &[f32])| {
        vectorized(
            here!(),
            #[inline(always)]
            move || {
                for (((weight, m), v), gradient) in weight.iter_mut().zip(m).zip(v).zip(gradient) {
                    let gradient = gradient * scale;
                    *m += m_share * (gradient - *m);
                    *v += v_share * (gradient * gradient - *v);
                    *weight = *weight * decay - rate * *m / (v.sqrt() * v_scale + epsilon);
                }
            },
        );
    };
    write(weight, |weight| {
        write(m, |m| {
            write(v, |v| {
                let [weight, m, v] = [weight, m, v].map(|values| values.par_chunks_mut(GRAIN));
                (weight, m, v, gradient.par_chunks(GRAIN)).into_par_iter().for_each(update);
                Ok(())
            })
        })
    })
}
