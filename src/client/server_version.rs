//! Asks the API server which Kubernetes release it is.

use keelet_config::Release;
use serde::Deserialize;

use super::{ApiClient, Error};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Version {
    git_version: String,
    /// A server that emulates an older release has only that release's API.
    emulation_minor: String,
}

impl ApiClient {
    /// Returns the known release that is nearest to the server's, or `None` if its version has no such form.
    pub async fn server_release(&self) -> Result<Option<Release>, Error> {
        let version: Version = self.get("/version").await?;
        Ok(Release::nearest_to(&format!("1.{}", version.emulation_minor)).or(Release::nearest_to(&version.git_version)))
    }
}
