//! The reference for Mamba-2's selective scan. Like the delta rule's, it runs on the host, takes one token at a time
//! and keeps every state.

use candle_core::{DType, Result, Tensor};

use super::recurrent::{TokenStates, add_to, like, on_host, softplus, store, walk, walk_back};
use super::sigmoid;
use crate::{MambaGradients, MambaHeads, MambaInput, MambaParameterGradients, Scan};

/// The scan's operands. Each is `[tokens, heads, _, _]`, so that one token's part broadcasts over its state.
struct Operands {
    heads: MambaHeads,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    /// Δ, and its derivative with respect to the interval.
    step_size: Tensor,
    slope: Tensor,
    /// These two have one row, which stands for every token.
    rate: Tensor,
    skip: Tensor,
    log_decay: Tensor,
}

impl Operands {
    fn new(input: &MambaInput) -> Result<Self> {
        let sizes @ MambaHeads { heads, size, groups, state_size } = input.heads;
        let tokens = input.tokens()?;
        let xbc = on_host(&input.xbc)?;
        let scalars = |x: &Tensor| on_host(x)?.reshape(((), heads, 1, 1));
        let for_each_head = |start: usize| {
            let vectors = xbc.narrow(1, start, groups * state_size)?.reshape((tokens, groups, 1, state_size))?;
            vectors.broadcast_as((tokens, groups, heads / groups, state_size))?.reshape((tokens, heads, state_size, 1))
        };
        let [b_start, c_start] = sizes.group_columns(0);
        let [low, high] = input.interval_limits;
        let interval = scalars(&input.interval)?.broadcast_add(&scalars(&input.interval_bias)?)?;
        let unclamped = softplus(&interval)?;
        let step_size = unclamped.clamp(low, high)?;
        let is_within_limits = step_size.eq(&unclamped)?.to_dtype(DType::F32)?;
        let rate = scalars(&input.log_rate)?.exp()?;
        Ok(Self {
            heads: sizes,
            x: xbc.narrow(1, 0, sizes.inner_width())?.reshape((tokens, heads, 1, size))?,
            b: for_each_head(b_start)?,
            c: for_each_head(c_start)?,
            slope: (sigmoid(&interval)? * is_within_limits)?,
            skip: scalars(&input.skip)?,
            log_decay: step_size.broadcast_mul(&rate)?.neg()?,
            step_size,
            rate,
        })
    }

    fn state_shape(&self) -> [usize; 3] {
        [self.heads.heads, self.heads.state_size, self.heads.size]
    }

    fn decayed(&self, row: usize, state: &Tensor) -> Result<Tensor> {
        state.broadcast_mul(&self.log_decay.get(row)?.exp()?)
    }

    /// Returns `Δ × x`.
    fn update(&self, row: usize) -> Result<Tensor> {
        self.x.get(row)?.broadcast_mul(&self.step_size.get(row)?)
    }

    fn states(&self, table: Option<&Tensor>, scan: &Scan) -> Result<Vec<TokenStates>> {
        walk(scan, table, &self.state_shape(), |row, state| {
            self.decayed(row, state)? + self.b.get(row)?.broadcast_mul(&self.update(row)?)?
        })
    }
}

pub fn forward(input: &MambaInput, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let operands = Operands::new(input)?;
    let states = operands.states(Some(table), scan)?;
    let mut outputs = Vec::new();
    for (row, state) in states.iter().enumerate() {
        outputs.push(state.after.broadcast_mul(&operands.c.get(row)?)?.sum_keepdim(1)?);
    }
    store(scan, table, &states)?;
    like(&input.xbc, &(Tensor::stack(&outputs, 0)? + operands.x.broadcast_mul(&operands.skip)?)?)
}

pub fn backward(
    d: &Tensor,
    input: &MambaInput,
    scan: &Scan,
    gradients: MambaParameterGradients,
) -> Result<MambaGradients> {
    let tokens = input.backward_tokens(d, scan)?;
    let operands = Operands::new(input)?;
    let heads = input.heads;
    let d = on_host(d)?.reshape(operands.x.shape())?;
    let states = operands.states(None, scan)?;

    // Each list is filled from the last row to the first.
    let mut d_updates = Vec::new();
    let mut d_bs = Vec::new();
    let mut d_cs = Vec::new();
    let mut d_log_decays = Vec::new();
    walk_back(scan, &operands.state_shape(), |row, d_state| {
        let d = d.get(row)?;
        let d_state = (d_state + operands.c.get(row)?.broadcast_mul(&d)?)?;
        let d_before = operands.decayed(row, &d_state)?;
        d_updates.push(d_state.broadcast_mul(&operands.b.get(row)?)?.sum_keepdim(1)?);
        d_bs.push(d_state.broadcast_mul(&operands.update(row)?)?.sum(2)?);
        d_cs.push(states[row].after.broadcast_mul(&d)?.sum(2)?);
        d_log_decays.push((&d_before * &states[row].before)?.sum_keepdim((1, 2))?);
        Ok(d_before)
    })?;
    let stack = |rows: Vec<Tensor>| Tensor::stack(&Vec::from_iter(rows.into_iter().rev()), 0);
    let sum_groups = |d: Tensor| d.reshape((tokens, heads.groups, (), heads.state_size))?.sum(2)?.flatten_from(1);

    let d_update = stack(d_updates)?;
    let d_log_decay = stack(d_log_decays)?;
    let d_x = (d_update.broadcast_mul(&operands.step_size)? + d.broadcast_mul(&operands.skip)?)?;
    let d_xbc = Tensor::cat(&[d_x.flatten_from(1)?, sum_groups(stack(d_bs)?)?, sum_groups(stack(d_cs)?)?], 1)?;
    let d_step_size = ((d_update * &operands.x)?.sum_keepdim(3)? - d_log_decay.broadcast_mul(&operands.rate)?)?;
    let d_interval = (d_step_size * &operands.slope)?;
    add_to(gradients.log_rate, &(d_log_decay * &operands.log_decay)?.sum(0)?)?;
    add_to(gradients.interval_bias, &d_interval.sum(0)?)?;
    add_to(gradients.skip, &(d * &operands.x)?.sum(3)?.sum(0)?)?;
    Ok(MambaGradients { xbc: like(&input.xbc, &d_xbc)?, interval: like(&input.interval, &d_interval)? })
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::Predecessor::{Nothing, Row};

    fn floats(x: &Tensor) -> Vec<f32> {
        x.flatten_all().unwrap().to_vec1().unwrap()
    }

    fn one_head(xbc: &[[f32; 3]; 2], interval_limits: [f32; 2]) -> Result<MambaInput> {
        let scalar = |value: f32| Tensor::new(&[value], &Device::Cpu);
        Ok(MambaInput {
            heads: MambaHeads { heads: 1, size: 1, groups: 1, state_size: 1 },
            xbc: Tensor::new(xbc, &Device::Cpu)?,
            interval: Tensor::new(&[[-9.0_f32], [9.0]], &Device::Cpu)?,
            log_rate: scalar(std::f32::consts::LN_2.ln())?,
            interval_bias: scalar(0.0)?,
            skip: scalar(10.0)?,
            interval_limits,
        })
    }

    #[test]
    fn two_tokens_follow_the_formula() -> Result<()> {
        // Δ is clamped to 1 and then to 2, so the second token decays the state to a quarter.
        let input = one_head(&[[2.0, 4.0, 3.0], [1.0, 5.0, 0.5]], [1.0, 2.0])?;
        let table = Tensor::zeros((1, 1), DType::F32, &Device::Cpu)?;
        let output = floats(&forward(&input, &table, &Scan::new(vec![Nothing, Row(0)], &[]))?);
        assert!((output[0] - (3.0 * 8.0 + 20.0)).abs() < 1e-5, "{output:?}");
        assert!((output[1] - (0.5 * (2.0 + 10.0) + 10.0)).abs() < 1e-5, "{output:?}");
        Ok(())
    }

    #[test]
    fn the_backward_pass_agrees_with_finite_differences() -> Result<()> {
        const STEP: f32 = 4e-3;
        let mut rng = StdRng::seed_from_u64(1);
        let mut random = |shape: &[usize]| {
            let values = (0..shape.iter().product()).map(|_| rng.random_range(-1.0_f32..1.0));
            Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)
        };
        let heads = MambaHeads { heads: 4, size: 2, groups: 2, state_size: 3 };
        let scan = Scan::new(vec![Nothing, Row(0), Row(1), Row(2), Row(1), Row(4), Nothing], &[]);
        let tokens = scan.tokens();
        // With their biases, these intervals fall below, within and above the limits, and never close to one.
        let intervals = (0..tokens * 4).map(|index| [-3.0_f32, -0.5, 0.0, 0.5, 3.0][index % 5]);
        let intervals = Tensor::from_iter(intervals, &Device::Cpu)?.reshape((tokens, 4))?;
        let point =
            [random(&[tokens, heads.width()])?, intervals, random(&[4])?, (random(&[4])? * 0.3)?, random(&[4])?];
        let d = random(&[tokens, heads.inner_width()])?;
        let input = |[xbc, interval, log_rate, interval_bias, skip]: [Tensor; 5]| MambaInput {
            heads,
            xbc,
            interval,
            log_rate,
            interval_bias,
            skip,
            interval_limits: [0.2, 2.0],
        };

        let zeros = || Tensor::zeros(4, DType::F32, &Device::Cpu);
        let [d_log_rate, d_bias, d_skip] = [zeros()?, zeros()?, zeros()?];
        let parameters =
            MambaParameterGradients { log_rate: Some(&d_log_rate), interval_bias: Some(&d_bias), skip: Some(&d_skip) };
        let d_input = backward(&d, &input(point.clone()), &scan, parameters)?;

        let table = Tensor::zeros((scan.states(), heads.state_width()), DType::F32, &Device::Cpu)?;
        for (which, gradient) in [d_input.xbc, d_input.interval, d_log_rate, d_bias, d_skip].iter().enumerate() {
            for (index, got) in floats(gradient).into_iter().enumerate() {
                let output = |shift: f32| {
                    let mut values = floats(&point[which]);
                    values[index] += shift;
                    let mut shifted = point.clone();
                    shifted[which] = Tensor::from_vec(values, gradient.shape(), &Device::Cpu)?;
                    forward(&input(shifted), &table, &scan)
                };
                let change = ((output(STEP)? - output(-STEP)?)? * &d)?.sum_all()?.to_scalar::<f32>()?;
                let want = change / (2.0 * STEP);
                assert!((got - want).abs() < 1e-3, "tensor {which}, element {index}: {got}, not {want}");
            }
        }
        Ok(())
    }
}
