//! Queries on a pod's status.

use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};

/// Adds queries to the API's `PodStatus`.
pub trait PodStatusExt {
    /// Whether the phase is `Succeeded` or `Failed`.
    fn is_terminal(&self) -> bool;

    /// Whether the condition of this type has the status `True`.
    fn has_condition(&self, condition: &str) -> bool;

    /// Returns the statuses of the init, regular and ephemeral containers.
    fn containers(&self) -> impl Iterator<Item = &ContainerStatus>;

    fn container(&self, name: &str) -> Option<&ContainerStatus> {
        self.containers().find(|status| status.name == name)
    }
}

impl PodStatusExt for PodStatus {
    fn is_terminal(&self) -> bool {
        matches!(self.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    fn has_condition(&self, condition: &str) -> bool {
        self.conditions.iter().flatten().any(|found| found.type_ == condition && found.status == "True")
    }

    fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        [&self.init_container_statuses, &self.container_statuses, &self.ephemeral_container_statuses]
            .into_iter()
            .flatten()
            .flatten()
    }
}
