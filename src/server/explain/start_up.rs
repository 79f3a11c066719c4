//! Draws a pod's start as a timeline, with one bar for each thing that it has waited for.

use std::fmt;

use jiff::Timestamp;

use super::text;
use crate::client::events::timeline::{StartUp, Step, Wait};

/// Steps that are shorter than this are left out.
const MIN_STEP_SECONDS: f64 = 0.001;
/// The characters that stand for the whole start.
const WIDTH: usize = 40;

/// The waits that go on at `now` are drawn too, while the pod is not ready yet.
pub fn write(out: &mut impl fmt::Write, start_up: &StartUp, waits: &[Wait], now: Timestamp) -> fmt::Result {
    let StartUp { began, ready_at, steps } = start_up;
    let after = |time: Timestamp| time.duration_since(*began).as_secs_f64().max(0.0);
    let total = after(ready_at.unwrap_or(now)).max(MIN_STEP_SECONDS);
    let mut steps = steps.clone();
    if ready_at.is_some() {
        writeln!(out, "\nStart-up took {total:.3} s")?;
    } else {
        writeln!(out, "\nStart-up so far, {total:.3} s")?;
        let so_far = |wait: &Wait| Step {
            what: format!("{} (goes on)", wait.what),
            began: wait.since,
            seconds: total - after(wait.since),
        };
        steps.extend(waits.iter().map(so_far));
        steps.sort_by_key(|step| step.began);
    }
    for Step { what, began, seconds } in steps.iter().filter(|step| step.seconds >= MIN_STEP_SECONDS) {
        let column = |time: f64| (time / total * WIDTH as f64).round() as usize;
        let first = column(after(*began)).min(WIDTH - 1);
        let end = column(after(*began) + seconds).clamp(first + 1, WIDTH);
        let bar = " ".repeat(first) + &"█".repeat(end - first);
        writeln!(out, "  |{bar:WIDTH$}| {seconds:8.3} s  {}", text::sanitize(what))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::events::WaitReason;

    #[test]
    fn each_step_is_a_bar_at_its_own_time() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let step = |what: &str, second, seconds| Step { what: what.into(), began: at(second), seconds };
        let steps = vec![step("short", 0, 0.01), step("unseen", 0, 0.0001), step("sandbox", 1, 1.0)];
        let start_up = StartUp { began: at(0), ready_at: None, steps };
        let wait = Wait { reason: WaitReason::Image, what: "image".into(), since: at(2), cause: None, remedy: "" };
        let mut drawn = String::new();
        write(&mut drawn, &start_up, &[wait], at(4)).unwrap();
        let wanted = "
Start-up so far, 4.000 s
  |█                                       |    0.010 s  short
  |          ██████████                    |    1.000 s  sandbox
  |                    ████████████████████|    2.000 s  image (goes on)
";
        assert_eq!(drawn, wanted);
    }
}
