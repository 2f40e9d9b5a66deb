//! `rlhf plugin check`: tries a plugin against the rules of the ABI, with no model.

mod cases;
mod drive;

use anyhow::{Context, Result, ensure};
use rlhf_core::Needs;

use self::cases::{Row, edges, random};
use self::drive::{Outcome, drive, loss, pair, prepare};
use crate::instance::Refusal;
use crate::{Descriptor, Instance, Kind};

const RANDOM_CASES: u64 = 6;
/// Of finite differences.
const STEP: f32 = 1.0 / 512.0;

/// A check's name, and how it went: a remark if it passed or did not apply, or the fault.
pub type Finding = (&'static str, Result<String>);

/// Runs the checks that concern the plugin's kind, one as each is asked for.
pub fn check<'a>(descriptor: &'a Descriptor, params: &'a [(String, String)]) -> Result<impl Iterator<Item = Finding>> {
    type Check<'a> = fn(&Subject<'a>) -> Result<String>;
    let subject = Subject { descriptor, params };
    let kind = descriptor.kind;
    subject.start()?;
    let checks: [(&str, bool, Check); 8] = [
        ("finite outputs, written within bounds", true, Subject::outputs),
        ("derivatives against finite differences", matches!(kind, Kind::Kl | Kind::PolicyLoss), Subject::derivatives),
        ("derivatives against finite differences", kind == Kind::PreferenceLoss, Subject::pair_derivatives),
        ("the same result when rows are reordered", !matches!(kind, Kind::KlControl | Kind::Parallel), Subject::order),
        ("the same result at any micro-batch size", kind == Kind::PolicyLoss, Subject::micro_batches),
        ("no gradient without an advantage", descriptor.needs(Needs::ONLY_ADVANTAGED), Subject::advantage),
        ("the same answer from every instance", kind == Kind::Parallel, Subject::agreement),
        ("state survives save and load", true, Subject::state),
    ];
    Ok(checks.into_iter().filter(|(_, applies, _)| *applies).map(move |(name, _, check)| (name, check(&subject))))
}

struct Subject<'a> {
    descriptor: &'a Descriptor,
    params: &'a [(String, String)],
}

impl Subject<'_> {
    fn start(&self) -> Result<Instance> {
        Instance::create(self.descriptor, self.params)
    }

    /// The host's calls themselves look for stray writes and for numbers that are not finite.
    fn outputs(&self) -> Result<String> {
        let mut plugin = self.start()?;
        let mut refused = Vec::new();
        for (round, case) in (0..RANDOM_CASES).map(random).chain(edges()).enumerate() {
            match drive(&mut plugin, &case.rows, round) {
                Err(error) if case.is_edge && error.is::<Refusal>() => refused.push(case.name),
                outcome => drop(outcome.with_context(|| format!("on {}", case.name))?),
            }
        }
        Ok(if refused.is_empty() { String::new() } else { format!("it refuses {}", refused.join(", and ")) })
    }

    fn derivatives(&self) -> Result<String> {
        if self.descriptor.surrogate {
            return Ok("not compared: declared surrogate".into());
        }
        for case in (0..RANDOM_CASES).map(random) {
            let mut plugin = self.start()?;
            let rows = &case.rows;
            let slopes = drive(&mut plugin, rows, 0)?.rows;
            let scale = slopes.iter().flatten().map(|slope| slope.abs()).sum::<f64>() / slopes.concat().len() as f64;
            // A loss is not prepared again, so whatever it chose from the mini-batch stays chosen.
            let mut value = |row: Row| match self.descriptor.kind {
                Kind::PolicyLoss => anyhow::Ok(loss(&mut plugin, &[row], rows, 1)?.totals[0]),
                _ => Ok(drive(&mut plugin, &[row], 0)?.totals[0]),
            };
            for (index, row) in rows.iter().enumerate() {
                for (token, &slope) in slopes[index].iter().enumerate() {
                    let mut at = |shift: f32| {
                        let mut row = row.clone();
                        row.log_probs[token] += shift;
                        value(row)
                    };
                    let place = || format!("on {}, row {}, token {}", case.name, index + 1, token + 1);
                    check_slope(slope, [at(-STEP)?, at(0.0)?, at(STEP)?], 0.005 * scale, place)?;
                }
            }
        }
        Ok(String::new())
    }

    fn advantage(&self) -> Result<String> {
        for mut case in (0..RANDOM_CASES).map(random) {
            case.rows[0].advantages.fill(0.0);
            let slopes = drive(&mut self.start()?, &case.rows, 0)?.rows;
            ensure!(
                slopes[0].iter().all(|&slope| slope == 0.0),
                "there is one on {}, so it must not declare ONLY_ADVANTAGED",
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
        for (number, pair) in (0..RANDOM_CASES).flat_map(|seed| random(seed).rows).map(|row| pair(&row)).enumerate() {
            for (which, name) in ["chosen", "rejected"].into_iter().enumerate() {
                let shifted = [-STEP, 0.0, STEP].map(|shift| {
                    let mut pair = pair;
                    [&mut pair.chosen, &mut pair.rejected][which].score += f64::from(shift);
                    pair
                });
                let results = plugin.compare(&shifted)?;
                let losses = [0, 1, 2].map(|at| f64::from(results[at].loss));
                // A loss comes back as a float32.
                let rounding = losses[1].abs() * f64::from(f32::EPSILON / STEP);
                let place = || format!("on pair {}, by the {name} score", number + 1);
                check_slope(results[1].derivatives[which].into(), losses, rounding, place)?;
            }
        }
        Ok(String::new())
    }

    fn order(&self) -> Result<String> {
        for case in (0..RANDOM_CASES).map(random) {
            let mut plugin = self.start()?;
            let mut rows = case.rows;
            let fresh = plugin.save()?;
            let forwards = drive(&mut plugin, &rows, 0)?;
            if matches!(self.descriptor.kind, Kind::Reward | Kind::Shaper) && plugin.save()? != fresh {
                return Ok("not compared: each response changes its state".into());
            }
            rows.reverse();
            rows.rotate_left(1);
            rows.iter_mut().for_each(|row| row.group = (row.group + 1) % 3);
            let mut reordered = drive(&mut self.start()?, &rows, 0)?;
            reordered.rows.rotate_right(1);
            reordered.rows.reverse();
            ensure!(are_close(&forwards, &reordered), "on {}, the result depends on the order of the rows", case.name);
        }
        Ok(String::new())
    }

    fn micro_batches(&self) -> Result<String> {
        for case in (0..RANDOM_CASES).map(random) {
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

    fn agreement(&self) -> Result<String> {
        for (round, case) in (0..RANDOM_CASES).map(random).enumerate() {
            let answer = || drive(&mut self.start()?, &case.rows, round);
            ensure!(
                answer()? == answer()?,
                "on {}, two instances answer differently, so ranks or repeats of a run would disagree",
                case.name
            );
        }
        Ok(String::new())
    }

    fn state(&self) -> Result<String> {
        let run = |plugin: &mut Instance, rounds: std::ops::Range<u64>| {
            rounds.map(|round| drive(plugin, &random(round).rows, round as usize)).collect::<Result<Vec<_>>>()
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
             must cover all that outlives a step"
        );
        Ok(String::new())
    }
}

/// `values` are a step below a point, at it, and a step above.
fn check_slope(slope: f64, [below, here, above]: [f64; 3], slack: f64, place: impl Fn() -> String) -> Result<()> {
    // Beside a kink only one side is right, so anything from one to the other will do.
    let sides = [here - below, above - here].map(|change| change / f64::from(STEP));
    let slack = 0.01 * slope.abs() + slack + 1e-6;
    ensure!(
        (sides[0].min(sides[1]) - slack..=sides[0].max(sides[1]) + slack).contains(&slope),
        "{}, the derivative is {slope:.5} and finite differences give {:.5}; mend it, or if that is by design declare \
         it surrogate",
        place(),
        (sides[0] + sides[1]) / 2.0
    );
    Ok(())
}

/// Allows for sums taken in another order.
fn are_close(a: &Outcome, b: &Outcome) -> bool {
    let [a, b] = [a, b].map(|outcome| [outcome.rows.concat(), outcome.totals.clone()].concat());
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-5 + 1e-4 * a.abs())
}
