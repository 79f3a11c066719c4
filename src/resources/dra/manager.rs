//! Has drivers prepare and unprepare the claims of pods, and gives containers their CDI devices.
//!
//! A claim is in the checkpoint from before its drivers are first called until after they have unprepared it, so no crash
//! leaks a device. Both calls may be repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use keelet_config::Config;
use keelet_model::Pod;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::checkpoint::{ClaimInfo, DraCheckpoint, DriverState};
use super::claim_locks::ClaimLocks;
use super::drivers::Drivers;
use super::error::Error;
use super::state::{ClaimKey, DraState};
use super::{metrics, resource_claim, resource_slices};
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::plugins::PluginHandler;
use crate::resources::checkpoint::Checkpoint;
use crate::resources::manager::{ApplyError, ContainerContext, ResourceManager};
use crate::runtime::cri::{CdiDevice, ContainerConfig};
use crate::supervisor;

/// The claims of a pod that has no worker are tried this often.
const REPAIR_PERIOD: Duration = Duration::from_secs(10);

pub struct DraManager {
    api: ApiClient,
    drivers: Drivers,
    state: watch::Sender<DraState>,
    checkpoint: Checkpoint,
    locks: ClaimLocks,
    repairs: watch::Sender<Repairs>,
}

/// Where the checkpoint and the node's pods disagree.
#[derive(Clone, Default)]
struct Repairs {
    /// The UIDs of pods that have claims, and that have ended or are gone.
    abandoned: BTreeSet<String>,
    /// Running pods whose claims a lost checkpoint had, keyed by UID.
    unrecorded: BTreeMap<String, Arc<Pod>>,
}

impl DraManager {
    /// Restores the claims from the checkpoint.
    pub fn start(config: &Arc<Config>, api: ApiClient) -> io::Result<Arc<Self>> {
        let checkpoint = Checkpoint::new(config.paths.root.join("dra_manager_state"));
        let restored = checkpoint.load(|file: &DraCheckpoint| file.claims().is_some())?;
        let claims = restored.and_then(|file| file.claims()).into_iter().flatten().map(|claim| (claim.key(), claim));
        let state = watch::Sender::new(DraState { claims: claims.collect(), ..DraState::default() });
        metrics::register();
        metrics::update_claims_in_use(&BTreeMap::new(), &state.borrow().claims_in_use());
        let drivers = Drivers::new(config.clone(), state.clone());
        if !api.is_standalone() {
            let wipe =
                resource_slices::wipe_those_of_absent_drivers(api.clone(), config.node_name.clone(), drivers.watch());
            supervisor::spawn_vital("ResourceSlice cleanup", wipe);
        }
        let manager = Arc::new(Self {
            api,
            drivers,
            state,
            checkpoint,
            locks: ClaimLocks::default(),
            repairs: watch::Sender::default(),
        });
        supervisor::spawn_vital("ResourceClaim repair", manager.clone().repair());
        Ok(manager)
    }

    pub fn plugin_handler(&self) -> Arc<dyn PluginHandler> {
        Arc::new(self.drivers.clone())
    }

    /// Gives the claims and their devices' health, and notifies of each change.
    pub fn watch_state(&self) -> watch::Receiver<DraState> {
        self.state.subscribe()
    }

    async fn prepare_claims(&self, pod: &Pod, events: Option<&EventRecorder>) -> Result<(), Error> {
        let needed = pod.needed_claims()?;
        let keys: BTreeSet<ClaimKey> =
            needed.iter().map(|claim| (pod.meta.namespace.clone(), claim.name.into())).collect();
        let wait = events.map(|events| events.waiting_for(WaitReason::Devices, "its ResourceClaims"));
        let _guards = self.locks.lock_all(keys.clone()).await;
        let mut fetched = Vec::new();
        for claim in &needed {
            // A pod that is recorded has been checked, so that it can start again without the API server.
            if self.state.borrow().claim_of(pod, claim.name).is_none() {
                fetched.push(resource_claim::fetch(&self.api, pod, claim).await?);
            }
        }
        // A pod that is recorded cannot go before the drivers have answered, so it is not recorded for an absent one.
        for driver in fetched.iter().flat_map(|claim| claim.drivers.keys()) {
            self.drivers.client(driver).await?;
        }
        self.change(|state| fetched.iter().try_for_each(|claim| state.add_user(claim, &pod.meta.uid)))?;
        self.save().await?;
        drop(wait);

        let is_due = |claim: &&ClaimInfo| keys.contains(&claim.key()) && !claim.is_prepared;
        let mut due: Vec<ClaimInfo> = self.state.borrow().claims.values().filter(is_due).cloned().collect();
        for driver in drivers_of(&due) {
            let _wait = events.map(|events| events.waiting_for(WaitReason::Devices, format!("DRA driver {driver}")));
            let devices = self.drivers.client(&driver).await?.prepare(&claims_of(&due, &driver)).await?;
            for (state, devices) in due.iter_mut().filter_map(|claim| claim.drivers.get_mut(&driver)).zip(devices) {
                *state = DriverState { devices };
            }
        }
        let prepared = due.into_iter().map(|claim| (claim.key(), ClaimInfo { is_prepared: true, ..claim }));
        self.change(|state| state.claims.extend(prepared));
        Ok(self.save().await?)
    }

    async fn unprepare_claims(&self, uid: &str) -> Result<(), Error> {
        let keys: Vec<ClaimKey> = self.state.borrow().claims_used_by(uid).map(ClaimInfo::key).collect();
        let _guards = self.locks.lock_all(keys.iter().cloned().collect()).await;
        // One of the pods that the checkpoint lacks may share a claim with this one.
        let shares_a_claim = |other: &Pod| {
            let mut needed = other.needed_claims().into_iter().flatten();
            needed.any(|claim| keys.contains(&(other.meta.namespace.clone(), claim.name.into())))
        };
        if let Some(other) = self.repairs.borrow().unrecorded.values().find(|pod| shares_a_claim(pod)) {
            return Err(Error::Unrecorded(other.to_string()));
        }
        let last_used = self.change(|state| state.remove_user(&keys, uid));
        for driver in drivers_of(&last_used) {
            self.drivers.client(&driver).await?.unprepare(&claims_of(&last_used, &driver)).await?;
        }
        self.change(|state| last_used.iter().for_each(|claim| drop(state.claims.remove(&claim.key()))));
        Ok(self.save().await?)
    }

    fn lacks_claims_of(&self, pod: &Pod) -> bool {
        let state = self.state.borrow();
        pod.needed_claims().into_iter().flatten().any(|claim| state.claim_of(pod, claim.name).is_none())
    }

    /// A pod's worker prepares and unprepares its claims. This task does it where no worker will.
    async fn repair(self: Arc<Self>) {
        let mut repairs = self.repairs.subscribe();
        while repairs.wait_for(|repairs| !repairs.abandoned.is_empty() || !repairs.unrecorded.is_empty()).await.is_ok()
        {
            let unrecorded = self.repairs.borrow().unrecorded.clone();
            join_all(unrecorded.values().map(|pod| self.record_again(pod))).await;
            sleep(REPAIR_PERIOD).await;
            let abandoned = self.repairs.borrow().abandoned.clone();
            join_all(abandoned.iter().map(|uid| self.unprepare_abandoned(uid))).await;
        }
    }

    async fn record_again(&self, pod: &Pod) {
        let outcome = self.prepare_claims(pod, None).await;
        match outcome {
            Err(error) if self.lacks_claims_of(pod) && error.may_pass() => {
                warn!(%pod, %error, "cannot record a running pod's claims")
            }
            _ => self.repairs.send_modify(|repairs| drop(repairs.unrecorded.remove(&pod.meta.uid))),
        }
    }

    async fn unprepare_abandoned(&self, uid: &str) {
        match self.unprepare_claims(uid).await {
            Ok(()) => self.repairs.send_modify(|repairs| _ = repairs.abandoned.remove(uid)),
            Err(error) => tracing::debug!(uid, %error, "cannot unprepare the claims of a pod that has ended"),
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut DraState) -> T) -> T {
        let mut outcome = None;
        self.state.send_modify(|state| {
            let before = state.claims_in_use();
            outcome = Some(change(state));
            metrics::update_claims_in_use(&before, &state.claims_in_use());
        });
        outcome.expect("send_modify calls its closure")
    }

    async fn save(&self) -> io::Result<()> {
        self.checkpoint.save(|| self.state.borrow().to_json()).await
    }

    fn add_cdi_devices(&self, context: ContainerContext, config: &mut ContainerConfig) -> Result<(), Error> {
        let state = self.state.borrow();
        for used in context.pod.claims_of(context.container) {
            let claim = state
                .claim_of(context.pod, used.claim_name)
                .ok_or_else(|| Error::NotReserved(used.claim_name.into()))?;
            for id in claim.devices_for(used.request).flat_map(|(_, device)| &device.cdi_device_ids) {
                if context.runtime_health.borrow().ignores_cdi {
                    return Err(Error::CdiUnsupported(claim.name.clone()));
                }
                if config.cdi_devices.iter().all(|device| device.name != *id) {
                    config.cdi_devices.push(CdiDevice { name: id.clone() });
                }
            }
        }
        Ok(())
    }
}

fn drivers_of(claims: &[ClaimInfo]) -> BTreeSet<String> {
    claims.iter().flat_map(|claim| claim.drivers.keys().cloned()).collect()
}

fn claims_of<'a>(claims: &'a [ClaimInfo], driver: &str) -> Vec<&'a ClaimInfo> {
    claims.iter().filter(|claim| claim.drivers.contains_key(driver)).collect()
}

impl ResourceManager for DraManager {
    fn has_allocations(&self, uid: &str) -> bool {
        self.state.borrow().claims_used_by(uid).next().is_some()
    }

    fn restore(&self, pod: &Pod) {
        if self.lacks_claims_of(pod) {
            self.repairs
                .send_modify(|repairs| drop(repairs.unrecorded.insert(pod.meta.uid.clone(), Arc::new(pod.clone()))));
        }
    }

    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        let users =
            Vec::from_iter(self.state.borrow().claims.values().flat_map(|claim| claim.pod_uids.keys().cloned()));
        let abandoned: BTreeSet<String> = users.into_iter().filter(|uid| !is_kept(uid)).collect();
        self.repairs.send_if_modified(|repairs| {
            repairs.abandoned = abandoned;
            !repairs.abandoned.is_empty()
        });
    }

    fn prepare<'a>(&'a self, pod: &'a Pod, events: &'a EventRecorder) -> BoxFuture<'a, Result<(), ApplyError>> {
        if !pod.uses_resource_claims() {
            return Box::pin(std::future::ready(Ok(())));
        }
        Box::pin(async move { Ok(metrics::timed("PrepareResources", self.prepare_claims(pod, Some(events))).await?) })
    }

    fn unprepare<'a>(&'a self, uid: &'a str) -> BoxFuture<'a, Result<(), ApplyError>> {
        if let Some(pod) = self.repairs.borrow().unrecorded.get(uid) {
            return Box::pin(std::future::ready(Err(Error::Unrecorded(pod.to_string()).into())));
        }
        if !self.has_allocations(uid) {
            return Box::pin(std::future::ready(Ok(())));
        }
        Box::pin(async move { Ok(metrics::timed("UnprepareResources", self.unprepare_claims(uid)).await?) })
    }

    fn apply_to_container<'a>(
        &'a self,
        context: ContainerContext<'a>,
        config: &'a mut ContainerConfig,
    ) -> BoxFuture<'a, Result<(), ApplyError>> {
        if !context.pod.uses_resource_claims() {
            return Box::pin(std::future::ready(Ok(())));
        }
        Box::pin(async move {
            // A claim without devices was recorded anew, or its drivers have not answered yet.
            let has_devices = |claim: &ClaimInfo| claim.is_prepared || claim.devices_for("").next().is_some();
            if self.lacks_claims_of(context.pod)
                || !self.state.borrow().claims_used_by(&context.pod.meta.uid).all(has_devices)
            {
                self.prepare_claims(context.pod, None).await?;
            }
            Ok(self.add_cdi_devices(context, config)?)
        })
    }
}
