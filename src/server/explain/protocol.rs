//! What `keelet explain` and the daemon say to each other.
//!
//! A client sends one [`ExplainRequest`], closes its side of the socket, and reads one [`ExplainResponse`]. Both are
//! JSON. After an upgrade the client can be newer than the daemon, so the serialised names must not change.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long either side waits for the other.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Asks for one report.
#[derive(Deserialize, Serialize)]
pub struct ExplainRequest {
    /// This is `NAMESPACE/POD` or `service/NAMESPACE/NAME`. An empty subject means the node.
    pub subject: String,
    pub as_json: bool,
}

/// The text that the client prints.
#[derive(Deserialize, Serialize)]
pub enum ExplainResponse {
    #[serde(rename = "Ok")]
    Report(String),
    #[serde(rename = "Err")]
    Error(String),
}

/// Returns where the daemon with this `--root-dir` listens.
pub fn socket_path(root: &Path) -> PathBuf {
    root.join("keelet/explain.sock")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn messages_keep_their_serialised_names() {
        let request = ExplainRequest { subject: "ns/pod".into(), as_json: true };
        assert_eq!(json!(request), json!({"subject": "ns/pod", "as_json": true}));
        assert_eq!(json!(ExplainResponse::Report("text".into())), json!({"Ok": "text"}));
        assert_eq!(json!(ExplainResponse::Error("text".into())), json!({"Err": "text"}));
    }
}
