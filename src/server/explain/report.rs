//! Finds the report on a subject, for the socket and for the HTTPS API alike.

use std::fmt::Display;

use serde::Serialize;

use super::explainer::Explainer;
use super::node::NodeReport;
use super::pod::PodReport;

#[derive(Debug, thiserror::Error)]
pub enum ExplainError {
    #[error("{0:?} is neither NAMESPACE/POD nor service/NAMESPACE/NAME")]
    MalformedSubject(String),
    #[error("this node knows no pod {0:?}; `keelet explain` shows what it waits for")]
    UnknownPod(String),
    #[error("{0}")]
    Proxier(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

impl Explainer {
    /// `subject` is `NAMESPACE/POD` or `service/NAMESPACE/NAME`. An empty one means the node.
    pub async fn report(&self, subject: &str, as_json: bool) -> Result<String, ExplainError> {
        match subject.split('/').collect::<Vec<_>>()[..] {
            [""] => render(&NodeReport::new(self), as_json),
            ["service" | "svc", namespace, name] => {
                let explanation = self.proxier.explain(namespace, name).await;
                render(&explanation.map_err(|error| ExplainError::Proxier(error.into()))?, as_json)
            }
            [namespace, name] | ["pod", namespace, name] => {
                let snapshot = self.pods.find(namespace, name);
                render(&PodReport::new(&snapshot.ok_or_else(|| ExplainError::UnknownPod(subject.into()))?), as_json)
            }
            _ => Err(ExplainError::MalformedSubject(subject.into())),
        }
    }
}

fn render(report: &(impl Serialize + Display), as_json: bool) -> Result<String, ExplainError> {
    Ok(if as_json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() })
}
