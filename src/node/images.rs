//! The list of images in the Node's status.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::runtime::{Runtime, cri};

const POLL_PERIOD: Duration = Duration::from_secs(30);
const NAMES_PER_IMAGE: usize = 5;

/// Runs apart from the status updater, which must keep writing while the runtime hangs.
pub async fn poll(runtime: &Runtime, limit: i32, list: watch::Sender<Value>) {
    loop {
        if let Ok(images) = runtime.images().await {
            list.send_replace(image_list(images, limit));
        }
        sleep(POLL_PERIOD).await;
    }
}

/// Lists the largest images, which the scheduler weighs. A negative `limit` means all.
fn image_list(mut images: Vec<cri::Image>, limit: i32) -> Value {
    images.sort_by(|a, b| b.size.cmp(&a.size).then_with(|| a.id.cmp(&b.id)));
    images.truncate(limit.try_into().unwrap_or(usize::MAX));
    let entries = images.into_iter().map(|mut image| {
        image.repo_digests.sort();
        image.repo_tags.sort();
        let names: Value = image.repo_digests.into_iter().chain(image.repo_tags).take(NAMES_PER_IMAGE).collect();
        json!({"names": names, "sizeBytes": image.size})
    });
    entries.collect()
}
