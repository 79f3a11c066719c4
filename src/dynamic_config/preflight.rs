//! Notices that the machine has changed so that keelet would start on the local files, but not on last-known-good.

use keelet_config::Config;
use keelet_config::flags::Flags;
use keelet_host::machine::Machine;

use super::store::{FailedPreflight, Records};

/// Runs `check` on the last-known-good configuration, and returns the failure if only that configuration fails.
///
/// A failure that the local files share is the machine's fault, and giving up the checkpoint would not help.
pub async fn check_last_known_good(
    flags: &Flags,
    records: &Records,
    check: impl AsyncFn(&Config, &Machine) -> anyhow::Result<()>,
) -> Option<FailedPreflight> {
    let checkpoint = records.last_known_good.as_ref()?;
    let machine = Machine::inspect().ok()?;
    let error = check(&checkpoint.load(flags).ok()?, &machine).await.err()?;
    check(&Config::load(flags).ok()?, &machine).await.ok()?;
    Some(FailedPreflight { checkpoint: checkpoint.clone(), cause: format!("{error:#}") })
}
