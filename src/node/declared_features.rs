//! The Node's `declaredFeatures`, by which the control plane knows what it may ask of this node.

use keelet_config::{Config, Feature};

/// Each is declared under the name of its gate. The API server wants them sorted.
const DECLARABLE: [Feature; 4] = [
    Feature::ExtendWebSocketsToKubelet,
    Feature::InPlacePodLevelResourcesVerticalScaling,
    Feature::InPlacePodVerticalScalingInitContainers,
    Feature::RestartAllContainersOnContainerExits,
];

/// Returns `None` if the node declares nothing. That also removes the list of a kubelet which ran here before.
pub fn of(config: &Config) -> Option<Vec<String>> {
    let enabled = DECLARABLE.into_iter().filter(|feature| config.is_enabled(*feature));
    config.is_enabled(Feature::NodeDeclaredFeatures).then(|| enabled.map(|feature| format!("{feature:?}")).collect())
}
