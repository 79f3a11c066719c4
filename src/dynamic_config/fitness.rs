//! Whether the machine has changed so that keelet would start on the local files, but no longer on last-known-good.

use keelet_config::Config;
use keelet_config::flags::Flags;
use keelet_host::machine::Machine;

use super::checkpoint::Checkpoint;
use super::store::Records;
use crate::resources::{Capacity, CpuManager};
use crate::server;

/// With the cause. A fault that the local files share is the machine's, and giving up the checkpoint would not help.
pub async fn of_last_known_good(flags: &Flags, records: &Records) -> Option<(Checkpoint, String)> {
    let good = records.last_known_good.as_ref()?;
    let machine = Machine::inspect().ok()?;
    let cause = check(&good.load(flags).ok()?, &machine).await.err()?;
    check(&Config::load(flags).ok()?, &machine).await.ok()?;
    Some((good.clone(), format!("{cause:#}")))
}

/// Those checks of a start whose outcome a ConfigMap can change.
async fn check(config: &Config, machine: &Machine) -> anyhow::Result<()> {
    server::try_health_port(&config.kubelet).await?;
    config.proxy_source()?;
    Capacity::new(config, machine, 0).leaves_room_for_pods(machine)?;
    CpuManager::check(config, machine)?;
    Ok(())
}
