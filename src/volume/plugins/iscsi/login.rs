//! Discovers a target and logs in to it. The host's own records and sessions are used where they fit, and never
//! changed.

use std::io;

use futures::future::join_all;
use keelet_model::IscsiVolumeSource;

use super::chap::Chap;
use super::iscsiadm::Iscsiadm;
use super::portals::{base_iface, own_iface};
use super::sessions::{Session, sessions_of};
use crate::volume::plugins::context::VolumeContext;

/// Returns a session for each portal that works, and what is wrong with the others. The caller has to hold the target's
/// lock.
pub async fn log_in_to_portals(
    context: &mut VolumeContext,
    source: &IscsiVolumeSource,
    portals: &[String],
    chap: &Chap,
) -> io::Result<(Vec<Session>, Vec<String>)> {
    let iscsiadm = Iscsiadm { tool_lock: context.tool_lock.clone(), iqn: &source.iqn };
    let host = context.host.clone();
    remove_pending_records(context, &iscsiadm).await?;
    let existing = usable(source, portals).await?;
    let missing: Vec<&String> =
        portals.iter().filter(|it| existing.iter().all(|session| session.portal != **it)).collect();
    if missing.is_empty() {
        return Ok((existing, Vec::new()));
    }

    let records = iscsiadm.node_records().await?;
    let base = base_iface(source);
    let own = own_iface(source);
    let has_host_record = |portal: &str| records.iter().any(|it| !it.is_own && it.portal == portal && it.iface == base);
    let iface_at =
        |portal: &str| if source.initiator_name.is_empty() && !has_host_record(portal) { base } else { &own };
    if missing.iter().any(|portal| iface_at(portal) == own) && existing.iter().all(|session| session.iface != own) {
        iscsiadm.clone_iface(base, &own, &source.initiator_name).await?;
    }
    // The portals are locked in sorted order, so that two volumes cannot wait for each other.
    let mut guards = Vec::new();
    for portal in if chap.discovery.is_none() { &[] } else { &missing[..] } {
        guards.push(host.iscsi_locks.lock(portal).await);
    }
    let known = iscsiadm.discovery_portals().await?;
    let needs_record = |portal: &String| chap.discovery.is_some() && !known.contains(portal);
    context
        .update_record(|plugin_data| {
            plugin_data.pending_discoveries =
                missing.iter().copied().filter(|portal| needs_record(portal)).cloned().collect();
            plugin_data.pending_nodes =
                missing.iter().map(|portal| (portal.to_string(), iface_at(portal).into())).collect();
        })
        .await?;

    // All portals are tried at once, so that the dead ones cost one deadline together.
    let attempts = missing.iter().map(|portal| async {
        let iface = iface_at(portal);
        if let Some(credentials) = chap.discovery.as_ref().filter(|_| needs_record(portal)) {
            iscsiadm.add_discovery(portal, credentials).await?;
        }
        let group = match iscsiadm.discover(portal, iface).await {
            // The host's discovery record has its own credentials. The login works without a discovery, and learns the
            // true portal group.
            Err(error) if known.contains(portal) && error.kind() != io::ErrorKind::TimedOut => "1".into(),
            group => group.map_err(|error| io::Error::other(format!("discovery failed: {error}")))?,
        };
        if records.iter().any(|stale| stale.portal == **portal && stale.iface == iface) {
            iscsiadm.remove_node(portal, iface).await?;
        }
        iscsiadm.add_node(portal, &group, iface, chap.session.as_ref()).await?;
        iscsiadm.log_in(portal, iface).await
    });
    let outcomes = missing.iter().zip(join_all(attempts).await);
    let problems =
        outcomes.filter_map(|(portal, outcome)| Some(format!("portal {portal}: {}", outcome.err()?))).collect();
    remove_pending_records(context, &iscsiadm).await?;
    drop(guards);
    Ok((usable(source, portals).await?, problems))
}

/// Removes the records that a login has made and no session needs, including those of a login that was cut short.
pub async fn remove_pending_records(context: &mut VolumeContext, iscsiadm: &Iscsiadm<'_>) -> io::Result<()> {
    let plugin_data = &context.record.plugin_data;
    if plugin_data.pending_nodes.is_empty() {
        return Ok(());
    }
    for portal in &plugin_data.pending_discoveries {
        iscsiadm.remove_discovery(portal).await?;
    }
    let live = sessions_of(iscsiadm.iqn).await?;
    for (portal, iface) in &plugin_data.pending_nodes {
        if !live.iter().any(|session| (&session.portal, &session.iface) == (portal, iface)) {
            iscsiadm.remove_node(portal, iface).await?;
        }
    }
    context
        .update_record(|plugin_data| (plugin_data.pending_discoveries, plugin_data.pending_nodes) = Default::default())
        .await
}

/// Returns one session with the volume's initiator for each of these portals that has one.
pub async fn usable(source: &IscsiVolumeSource, portals: &[String]) -> io::Result<Vec<Session>> {
    let mut all = sessions_of(&source.iqn).await?;
    all.retain(|session| has_right_initiator(source, session));
    Ok(portals.iter().filter_map(|portal| all.iter().find(|it| it.portal == *portal).cloned()).collect())
}

/// The initiator matters, because the target may show another initiator another disk under the same LUN.
pub fn has_right_initiator(source: &IscsiVolumeSource, session: &Session) -> bool {
    match source.initiator_name.as_str() {
        "" => session.iface == base_iface(source) || session.iface == own_iface(source),
        name => session.initiator == name,
    }
}
