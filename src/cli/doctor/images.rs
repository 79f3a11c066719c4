//! Checks for pods that depend on another pod's pull secret.

use std::sync::Arc;

use keelet_model::Pod;

use super::{Doctor, Level};
use crate::client::ApiClient;
use crate::client::objects::ObjectCache;

impl Doctor {
    /// Warns of each pod that could use an image only because another pod has pulled it.
    pub async fn check_images(&mut self, pods: &[Arc<Pod>], api: &ApiClient) {
        let objects = ObjectCache::new(api.clone());
        for found in crate::images::images_without_secret(pods, &objects, &self.config.kubelet).await {
            let problem = format!(
                "{} has no pull secret for {}, and {} has; once that pod has pulled it, this one has to pull it too",
                found.pod, found.image, found.pod_with_secret
            );
            let remedy = "if the image is private, give the pod imagePullSecrets of its own";
            self.findings.add(Level::Warning, "images", problem, remedy);
        }
    }
}
