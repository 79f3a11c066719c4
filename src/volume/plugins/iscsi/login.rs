//! Discovery and login. The host's own records and sessions are used where they fit, and never changed.

use std::io;

use futures::future::join_all;
use keelet_model::Iscsi;

use super::admin::Admin;
use super::chap::Chap;
use super::sessions::Session;
use super::{Site, own_iface, sessions_of};
use crate::volume::spec;

/// Returns a session for each portal that works, and what is wrong with the others. It needs the target's turn.
pub async fn everywhere(
    site: &mut Site,
    source: &Iscsi,
    portals: &[String],
    chap: &Chap,
) -> io::Result<(Vec<Session>, Vec<String>)> {
    let admin = Admin { lease: site.lease.clone(), iqn: &source.iqn };
    let plugins = site.plugins.clone();
    discard_drafts(site, &admin).await?;
    let existing = usable(source, portals).await?;
    let missing: Vec<&String> =
        portals.iter().filter(|it| existing.iter().all(|session| session.portal != **it)).collect();
    if missing.is_empty() {
        return Ok((existing, Vec::new()));
    }

    let records = admin.node_records().await?;
    let base = spec::iface(source);
    let own = own_iface(source);
    let is_the_hosts = |portal: &str| records.iter().any(|it| !it.is_marked && it.portal == portal && it.iface == base);
    let iface_at = |portal: &str| if source.initiator_name.is_empty() && !is_the_hosts(portal) { base } else { &own };
    if missing.iter().any(|portal| iface_at(portal) == own) && existing.iter().all(|session| session.iface != own) {
        admin.clone_iface(base, &own, &source.initiator_name).await?;
    }
    // In sorted order, so that two volumes cannot wait for each other.
    let mut turns = Vec::new();
    for portal in if chap.discovery.is_none() { &[] } else { &missing[..] } {
        turns.push(plugins.iscsi.take(portal).await);
    }
    let known = admin.discovery_portals().await?;
    let needs_record = |portal: &String| chap.discovery.is_some() && !known.contains(portal);
    site.note(|notes| {
        notes.draft_discoveries = missing.iter().copied().filter(|portal| needs_record(portal)).cloned().collect();
        notes.draft_nodes = missing.iter().map(|portal| (portal.to_string(), iface_at(portal).into())).collect();
    })
    .await?;

    // All at once, so that dead portals cost one deadline together.
    let attempts = missing.iter().map(|portal| async {
        let iface = iface_at(portal);
        if let Some(credentials) = chap.discovery.as_ref().filter(|_| needs_record(portal)) {
            admin.add_discovery(portal, credentials).await?;
        }
        let group = match admin.discover(portal, iface).await {
            // The host's record has its own credentials. The login can do without, and learns the true group.
            Err(error) if known.contains(portal) && error.kind() != io::ErrorKind::TimedOut => "1".into(),
            group => group.map_err(|error| io::Error::other(format!("discovery failed: {error}")))?,
        };
        if records.iter().any(|stale| stale.portal == **portal && stale.iface == iface) {
            admin.remove_node(portal, iface).await?;
        }
        admin.add_node(portal, &group, iface, chap.session.as_ref()).await?;
        admin.log_in(portal, iface).await
    });
    let outcomes = missing.iter().zip(join_all(attempts).await);
    let problems =
        outcomes.filter_map(|(portal, outcome)| Some(format!("portal {portal}: {}", outcome.err()?))).collect();
    discard_drafts(site, &admin).await?;
    drop(turns);
    Ok((usable(source, portals).await?, problems))
}

/// Removes the records that a login has made and no session needs, also those of one that was cut short.
pub async fn discard_drafts(site: &mut Site, admin: &Admin<'_>) -> io::Result<()> {
    let notes = &site.record.notes;
    if notes.draft_nodes.is_empty() {
        return Ok(());
    }
    for portal in &notes.draft_discoveries {
        admin.remove_discovery(portal).await?;
    }
    let live = sessions_of(admin.iqn).await?;
    for (portal, iface) in &notes.draft_nodes {
        if !live.iter().any(|session| (&session.portal, &session.iface) == (portal, iface)) {
            admin.remove_node(portal, iface).await?;
        }
    }
    site.note(|notes| (notes.draft_discoveries, notes.draft_nodes) = Default::default()).await
}

/// The sessions on these portals that speak as the volume wants, one for each.
pub async fn usable(source: &Iscsi, portals: &[String]) -> io::Result<Vec<Session>> {
    let mut all = sessions_of(&source.iqn).await?;
    all.retain(|session| fits(source, session));
    Ok(portals.iter().filter_map(|portal| all.iter().find(|it| it.portal == *portal).cloned()).collect())
}

/// To another initiator, the target may show another disk under the same LUN.
pub fn fits(source: &Iscsi, session: &Session) -> bool {
    match source.initiator_name.as_str() {
        "" => session.iface == spec::iface(source) || session.iface == own_iface(source),
        name => session.initiator == name,
    }
}
