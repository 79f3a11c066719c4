//! The pods that depend on another pod's pull secret.

use std::sync::Arc;

use super::{Doctor, Level};
use crate::cluster::Api;
use crate::cluster::model::Pod;
use crate::cluster::objects::Objects;
use crate::pod;

impl Doctor {
    pub async fn check_images(&mut self, pods: &[Arc<Pod>], api: &Api) {
        let objects = Objects::new(api.clone());
        for found in pod::borrowed_images(pods, &objects, &self.config.kubelet).await {
            let problem = format!(
                "{} has no pull secret for {}, and {} has; once that pod has pulled it, this one has to pull it too",
                found.pod, found.image, found.lender
            );
            let remedy = "if the image is private, give the pod imagePullSecrets of its own";
            self.findings.add(Level::Warning, "images", problem, remedy);
        }
    }
}
