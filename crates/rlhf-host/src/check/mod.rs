//! Implements `rlhf plugin check`, which tests a plugin against the rules of the ABI without loading a model.

mod cases;
mod drive;

use anyhow::{Context, Result, ensure};
use rlhf_core::Needs;

use self::cases::{TestRow, edge_cases, random_batch};
use self::drive::{Outputs, drive, loss, pair, prepare};
use crate::errors::PluginError;
use crate::{Descriptor, Instance, Kind};

const RANDOM_CASES: u64 = 6;
/// The shift of an input by which derivatives are estimated.
const FINITE_DIFFERENCE_STEP: f32 = 1.0 / 512.0;

/// A check's name and its result. A check that passed or did not apply gives a remark, which may be empty.
pub type Finding = (&'static str, Result<String>);

/// Returns the checks that apply to the plugin's kind. Each runs when the iterator reaches it, so the caller can print
/// results as they come.
pub fn check<'a>(descriptor: &'a Descriptor, params: &'a [(String, String)]) -> Result<impl Iterator<Item = Finding>> {
    type Check<'a> = fn(&Checker<'a>) -> Result<String>;
    let checker = Checker { descriptor, params };
    let kind = descriptor.kind;
    checker.start()?;
    let mut checks: Vec<(&str, Check)> = vec![("finite outputs, written within bounds", Checker::outputs)];
    if matches!(kind, Kind::Kl | Kind::PolicyLoss) {
        checks.push(("derivatives against finite differences", Checker::token_derivatives));
    }
    if kind == Kind::PreferenceLoss {
        checks.push(("derivatives against finite differences", Checker::pair_derivatives));
    }
    if !matches!(kind, Kind::KlControl | Kind::Parallel | Kind::Curriculum) {
        checks.push(("the same result when rows are reordered", Checker::order_invariance));
    }
    if kind == Kind::PolicyLoss {
        checks.push(("the same result at any micro-batch size", Checker::micro_batch_invariance));
    }
    if descriptor.needs(Needs::ONLY_ADVANTAGED) {
        checks.push(("no gradient without an advantage", Checker::zero_advantage));
    }
    if matches!(kind, Kind::Parallel | Kind::Curriculum) {
        checks.push(("the same answer from every instance", Checker::determinism));
    }
    checks.push(("state survives save and load", Checker::save_and_load));
    Ok(checks.into_iter().map(move |(name, check)| (name, check(&checker))))
}

/// The plugin under test. Each check creates its own instances of it.
struct Checker<'a> {
    descriptor: &'a Descriptor,
    params: &'a [(String, String)],
}

impl Checker<'_> {
    fn start(&self) -> Result<Instance> {
        Instance::create(self.descriptor, self.params)
    }

    /// Runs the plugin on every test batch. [`Instance`] itself detects out-of-bounds writes and outputs that are not
    /// finite.
    fn outputs(&self) -> Result<String> {
        let mut plugin = self.start()?;
        let mut rejected = Vec::new();
        for (round, case) in (0..RANDOM_CASES).map(random_batch).chain(edge_cases()).enumerate() {
            match drive(&mut plugin, &case.rows, round) {
                Err(error) if case.is_edge && error.is::<PluginError>() => rejected.push(case.name),
                outputs => drop(outputs.with_context(|| format!("on {}", case.name))?),
            }
        }
        Ok(if rejected.is_empty() { String::new() } else { format!("it rejects {}", rejected.join(", and ")) })
    }

    fn token_derivatives(&self) -> Result<String> {
        if self.descriptor.surrogate {
            return Ok("not compared: declared surrogate".into());
        }
        for case in (0..RANDOM_CASES).map(random_batch) {
            let mut plugin = self.start()?;
            let rows = &case.rows;
            let derivatives = drive(&mut plugin, rows, 0)?.rows;
            let all = derivatives.concat();
            let mean_magnitude = all.iter().map(|derivative| derivative.abs()).sum::<f64>() / all.len() as f64;
            // `prepare` is not called again, so any tokens that a loss selected from the mini-batch stay selected.
            let mut value = |row: TestRow| match self.descriptor.kind {
                Kind::PolicyLoss => anyhow::Ok(loss(&mut plugin, &[row], rows, 1)?.totals[0]),
                _ => Ok(drive(&mut plugin, &[row], 0)?.totals[0]),
            };
            for (index, row) in rows.iter().enumerate() {
                for (token, &derivative) in derivatives[index].iter().enumerate() {
                    let mut value_at = |shift: f32| {
                        let mut row = row.clone();
                        row.log_probs[token] += shift;
                        value(row)
                    };
                    let location = || format!("on {}, row {}, token {}", case.name, index + 1, token + 1);
                    let values = Neighbourhood {
                        below: value_at(-FINITE_DIFFERENCE_STEP)?,
                        here: value_at(0.0)?,
                        above: value_at(FINITE_DIFFERENCE_STEP)?,
                    };
                    check_derivative(derivative, values, 0.005 * mean_magnitude, location)?;
                }
            }
        }
        Ok(String::new())
    }

    fn zero_advantage(&self) -> Result<String> {
        for mut case in (0..RANDOM_CASES).map(random_batch) {
            case.rows[0].advantages.fill(0.0);
            let derivatives = drive(&mut self.start()?, &case.rows, 0)?.rows;
            ensure!(
                derivatives[0].iter().all(|&derivative| derivative == 0.0),
                "on {}, a sequence with zero advantages has a gradient, so it must not declare ONLY_ADVANTAGED",
                case.name
            );
        }
        Ok(String::new())
    }

    fn pair_derivatives(&self) -> Result<String> {
        if self.descriptor.surrogate {
            return Ok("not compared: declared surrogate".into());
        }
        let mut plugin = self.start()?;
        let rows = (0..RANDOM_CASES).flat_map(|seed| random_batch(seed).rows);
        for (number, row) in rows.enumerate() {
            let pair = pair(&row);
            for (side, name) in ["chosen", "rejected"].into_iter().enumerate() {
                let shifted = [-FINITE_DIFFERENCE_STEP, 0.0, FINITE_DIFFERENCE_STEP].map(|shift| {
                    let mut pair = pair;
                    [&mut pair.chosen, &mut pair.rejected][side].score += f64::from(shift);
                    pair
                });
                let results = plugin.compare(&shifted)?;
                let loss = |index: usize| f64::from(results[index].loss);
                let losses = Neighbourhood { below: loss(0), here: loss(1), above: loss(2) };
                // The losses are float32, so the tolerance must cover their rounding error.
                let rounding = losses.here.abs() * f64::from(f32::EPSILON / FINITE_DIFFERENCE_STEP);
                let location = || format!("on pair {}, by the {name} score", number + 1);
                check_derivative(results[1].derivatives[side].into(), losses, rounding, location)?;
            }
        }
        Ok(String::new())
    }

    fn order_invariance(&self) -> Result<String> {
        for case in (0..RANDOM_CASES).map(random_batch) {
            let mut plugin = self.start()?;
            let mut rows = case.rows;
            let initial_state = plugin.save()?;
            let in_order = drive(&mut plugin, &rows, 0)?;
            if matches!(self.descriptor.kind, Kind::Reward | Kind::Shaper) && plugin.save()? != initial_state {
                return Ok("not compared: each response changes its state".into());
            }
            // Reorder the rows and renumber the groups, and then undo the reordering in the outputs.
            rows.reverse();
            rows.rotate_left(1);
            for row in &mut rows {
                row.group = (row.group + 1) % 3;
            }
            let mut reordered = drive(&mut self.start()?, &rows, 0)?;
            reordered.rows.rotate_right(1);
            reordered.rows.reverse();
            ensure!(are_close(&in_order, &reordered), "on {}, the result depends on the order of the rows", case.name);
        }
        Ok(String::new())
    }

    fn micro_batch_invariance(&self) -> Result<String> {
        for case in (0..RANDOM_CASES).map(random_batch) {
            let in_parts = |size: usize| {
                let mut plugin = self.start()?;
                prepare(&mut plugin, &case.rows)?;
                loss(&mut plugin, &case.rows, &case.rows, size)
            };
            let whole = in_parts(case.rows.len())?;
            ensure!(
                are_close(&whole, &in_parts(1)?) && are_close(&whole, &in_parts(5)?),
                "on {}, the loss, gradient or metrics change with the micro-batch size; normalise by `weights` or the \
                 mini-batch's totals",
                case.name
            );
        }
        Ok(String::new())
    }

    fn determinism(&self) -> Result<String> {
        for (round, case) in (0..RANDOM_CASES).map(random_batch).enumerate() {
            let answer = || drive(&mut self.start()?, &case.rows, round);
            ensure!(
                answer()? == answer()?,
                "on {}, two instances answer differently, so a run would not be reproducible; make the plugin deterministic",
                case.name
            );
        }
        Ok(String::new())
    }

    fn save_and_load(&self) -> Result<String> {
        let run = |plugin: &mut Instance, rounds: std::ops::Range<u64>| {
            rounds.map(|round| drive(plugin, &random_batch(round).rows, round as usize)).collect::<Result<Vec<_>>>()
        };
        let mut original = self.start()?;
        run(&mut original, 0..3)?;
        let state = original.save()?;
        let expected = run(&mut original, 3..6)?;
        let mut restored = self.start()?;
        restored.load(&state)?;
        ensure!(
            run(&mut restored, 3..6)? == expected,
            "an instance restored from saved state gives other results than the one that was saved; `save` and `load` \
             must cover all state that lasts from one step to the next"
        );
        Ok(String::new())
    }
}

/// A function's value at a point, and one [`FINITE_DIFFERENCE_STEP`] to each side of it.
struct Neighbourhood {
    below: f64,
    here: f64,
    above: f64,
}

/// Fails unless `derivative` agrees with the finite differences of `values`.
fn check_derivative(
    derivative: f64,
    values: Neighbourhood,
    tolerance: f64,
    location: impl Fn() -> String,
) -> Result<()> {
    // Near a kink, such as a clip boundary, only one of the one-sided differences is right. Any derivative between the
    // two is therefore accepted.
    let left = (values.here - values.below) / f64::from(FINITE_DIFFERENCE_STEP);
    let right = (values.above - values.here) / f64::from(FINITE_DIFFERENCE_STEP);
    let tolerance = 0.01 * derivative.abs() + tolerance + 1e-6;
    ensure!(
        (left.min(right) - tolerance..=left.max(right) + tolerance).contains(&derivative),
        "{}, the derivative is {derivative:.5} and finite differences give {:.5}; fix it, or if that is deliberate, \
         declare the plugin surrogate",
        location(),
        (left + right) / 2.0
    );
    Ok(())
}

/// Compares two results, with a tolerance for sums that were taken in a different order.
fn are_close(a: &Outputs, b: &Outputs) -> bool {
    let [a, b] = [a, b].map(|outputs| [outputs.rows.concat(), outputs.totals.clone()].concat());
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-5 + 1e-4 * a.abs())
}
