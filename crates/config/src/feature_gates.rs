//! Feature gates: their values in a release, and what keelet does about one that is changed.

use std::collections::BTreeMap;

use crate::Release;
use crate::release::{Row, rows};

/// The gates that change what keelet does. Each variant has its gate's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    AllowDNSOnlyNodeCSR,
    CPUManagerPolicyAlphaOptions,
    CPUManagerPolicyBetaOptions,
    ContainerCheckpoint,
    ContainerRestartRules,
    EnvFiles,
    ExecProbeTimeout,
    ExtendWebSocketsToKubelet,
    HostnameOverride,
    ImageVolume,
    InPlacePodLevelResourcesVerticalScaling,
    InPlacePodVerticalScalingInitContainers,
    KubeletFineGrainedAuthz,
    KubeletInUserNamespace,
    KubeletServiceAccountTokenForCredentialProviders,
    MemoryQoS,
    MutableCSINodeAllocatableCount,
    NodeDeclaredFeatures,
    NodeLogQuery,
    PreventStaticPodAPIReferences,
    ProcMountType,
    ResourceHealthStatus,
    ResourceHealthStatusMessage,
    RestartAllContainersOnContainerExits,
    SELinuxMount,
    SupplementalGroupsPolicy,
    UserNamespacesSupport,
}

/// The reason why keelet does not start with a feature gate's value.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum FeatureGateError {
    #[error("Kubernetes {} to {} has no such feature gate; remove it", Release::OLDEST, Release::NEWEST)]
    Unknown,
    #[error("this feature gate is locked to its default; remove it")]
    Locked,
    #[error("keelet does not support this setting; remove it")]
    Unsupported,
}

/// The gates as `featureGates` gives them.
type Given = BTreeMap<String, bool>;

pub fn is_enabled(given: &Given, release: Release, feature: Feature) -> bool {
    let name = format!("{feature:?}");
    let state = release.cell("gate", &name);
    given_value(given, &name, state).unwrap_or(state.is_some_and(is_on))
}

pub fn is_turned_off(given: &Given, release: Release, feature: Feature) -> bool {
    let name = format!("{feature:?}");
    let state = release.cell("gate", &name).filter(|state| is_on(state));
    given_value(given, &name, state) == Some(false)
}

fn is_on(state: &str) -> bool {
    state.ends_with("on")
}

/// Returns the value that the gate's own entry gives it, or else `AllAlpha` or `AllBeta`.
fn given_value(given: &Given, name: &str, state: Option<&str>) -> Option<bool> {
    let of_stage = || match state? {
        "alpha" => given.get("AllAlpha"),
        "beta" | "beta-on" => given.get("AllBeta"),
        _ => None,
    };
    given.get(name).or_else(of_stage).copied()
}

/// Returns the gates that are changed to no effect. Fails with the first that keelet must not start with.
///
/// No error depends on `release`. So a configuration that starts keelet once still does after its release has moved on.
pub fn ignored(given: &Given, release: Release) -> Result<Vec<&'static str>, Vec<(String, FeatureGateError)>> {
    let unknown = given.keys().filter(|name| rows("gate").all(|row| row.name != **name));
    let mut refused: Vec<_> = unknown.map(|name| (name.clone(), FeatureGateError::Unknown)).collect();
    let mut ignored = Vec::new();
    for row in rows("gate") {
        match is_ignored(&row, given, release) {
            Ok(is_ignored) => ignored.extend(is_ignored.then_some(row.name)),
            Err(error) => refused.push((row.name.to_owned(), error)),
        }
    }
    if refused.is_empty() { Ok(ignored) } else { Err(refused) }
}

fn is_ignored(gate: &Row, given: &Given, release: Release) -> Result<bool, FeatureGateError> {
    let states = || Release::all().filter_map(|release| gate.cell(release));
    let is_change =
        |state: &&str| given_value(given, gate.name, Some(state)).is_some_and(|value| value != is_on(state));
    let is_named = given.contains_key(gate.name);
    match gate.support() {
        Some("honours") => Ok(false),
        Some("refuses") if states().any(|state| is_change(&state)) => Err(FeatureGateError::Unsupported),
        _ if states().all(|state| state.starts_with("locked") && is_change(&state)) => Err(FeatureGateError::Locked),
        // A value that another release has by default comes with a configuration that the whole cluster shares.
        _ if is_named => Ok(states().all(|state| is_change(&state))),
        Some("ignores") => Ok(gate.cell(release).filter(is_change).is_some()),
        _ => Ok(false),
    }
}

#[cfg(test)]
mod tests {
    use super::Feature::{ImageVolume, MemoryQoS, NodeDeclaredFeatures, UserNamespacesSupport};
    use super::*;
    use crate::Config;

    fn config(release: &str, gates: &str) -> Config {
        Config::sample(&format!("--emulated-version={release} --feature-gates={gates}"))
    }

    #[test]
    fn a_gate_follows_its_entry_then_its_stage_then_the_release() {
        for (release, gates, feature, is_enabled, is_turned_off) in [
            ("1.34", "", ImageVolume, false, false),
            ("1.35", "", ImageVolume, true, false),
            ("1.34", "AllBeta=true", ImageVolume, true, false),
            ("1.35", "AllBeta=false", ImageVolume, false, true),
            ("1.36", "AllBeta=false", ImageVolume, true, false),
            ("1.34", "AllBeta=true,ImageVolume=false", ImageVolume, false, true),
            ("1.34", "AllBeta=true", MemoryQoS, false, false),
            ("1.35", "AllAlpha=false", NodeDeclaredFeatures, false, false),
            ("1.34", "NodeDeclaredFeatures=true", NodeDeclaredFeatures, true, false),
            ("1.36", "", NodeDeclaredFeatures, true, false),
            ("1.36", "UserNamespacesSupport=false", UserNamespacesSupport, false, true),
        ] {
            let config = config(release, gates);
            let found = (config.is_enabled(feature), config.is_turned_off(feature));
            assert_eq!(found, (is_enabled, is_turned_off), "{release} {gates} {feature:?}");
        }
    }

    #[test]
    fn only_a_promise_of_isolation_or_a_mistake_stops_the_start() {
        for release in Release::all() {
            let outcome = |gate: &str, value| {
                ignored(&[(gate.into(), value)].into(), release).map_err(|mut errors| errors.remove(0).1)
            };
            assert_eq!(outcome("PodsAPI", false), Ok(vec![]));
            assert_eq!(outcome("PodsAPI", true), Ok(vec!["PodsAPI"]));
            assert_eq!(outcome("MemoryManager", true), Ok(vec![]));
            assert_eq!(outcome("KubeletPSI", false), Ok(vec!["KubeletPSI"]));
            assert!(outcome("AllBeta", true).unwrap().contains(&"ClusterTrustBundleProjection"));
            assert_eq!(outcome("PodLevelResourceManagers", true), Err(FeatureGateError::Unsupported));
            assert_eq!(outcome("SidecarContainers", false), Err(FeatureGateError::Locked));
            assert_eq!(outcome("Teleport", false), Err(FeatureGateError::Unknown));
        }
    }

    #[test]
    fn each_feature_is_a_gate_that_the_table_marks_as_honoured() {
        let source = include_str!("feature_gates.rs");
        let variants = source.split_once("pub enum Feature {").unwrap().1.split_once('}').unwrap().0;
        for name in variants.split_whitespace().map(|line| line.trim_end_matches(',')) {
            let row = rows("gate").find(|row| row.name == name).expect(name);
            assert_eq!(row.support(), Some("honours"), "{name}");
        }
    }
}
