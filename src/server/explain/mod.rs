//! The socket behind `keelet explain`, for root alone. It answers from memory, so it works while all else is away.

mod node;
mod pod;
mod text;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keelet_config::Config;
use keelet_host::{IoContext, files};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::pod::PodStore;
use crate::{proxy, supervisor};

const MAX_QUESTION: u64 = 4 << 10;
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A client sends one, closes its side, and reads an [`Answer`]. Both are JSON.
#[derive(Deserialize, Serialize)]
pub struct Question {
    pub subject: String,
    pub as_json: bool,
}

pub type Answer = Result<String, String>;

pub struct Explainer {
    pub config: Arc<Config>,
    /// Where `config` came from.
    pub origin: String,
    pub last_known_good: watch::Receiver<Arc<Config>>,
    pub api: ApiClient,
    /// About the Node.
    pub events: EventRecorder,
    pub pods: PodStore,
    pub proxier: proxy::QueryHandle,
    pub proxier_health: watch::Receiver<proxy::Health>,
    /// Set once the runtime has answered.
    pub runtime_and_node: OnceLock<(watch::Receiver<crate::runtime::Health>, watch::Receiver<keelet_model::NodeFacts>)>,
}

pub fn socket_in(root: &Path) -> PathBuf {
    root.join("keelet/explain.sock")
}

impl Explainer {
    pub fn serve(self: Arc<Self>) -> io::Result<()> {
        let socket = socket_in(&self.config.paths.root);
        files::remove_file(&socket)?;
        let listener = UnixListener::bind(&socket).on("listen on", &socket)?;
        files::set_mode(&socket, 0o600)?;
        supervisor::spawn_vital("explain socket", async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(supervisor::spawn_isolated(
                        "explain request",
                        timeout(PATIENCE, self.clone().converse(stream)),
                    )),
                    Err(_) => sleep(Duration::from_secs(1)).await,
                }
            }
        });
        Ok(())
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut question = Vec::new();
        (&mut stream).take(MAX_QUESTION).read_to_end(&mut question).await?;
        let answer = self.answer(serde_json::from_slice(&question)?).await;
        stream.write_all(&serde_json::to_vec(&answer)?).await
    }

    async fn answer(&self, Question { subject, as_json }: Question) -> Answer {
        match subject.split('/').collect::<Vec<_>>()[..] {
            [""] => render(&node::Report::new(self), as_json),
            ["service" | "svc", namespace, name] => render(&self.proxier.explain(namespace, name).await?, as_json),
            [namespace, name] | ["pod", namespace, name] => {
                let unknown =
                    || format!("this node knows no pod {subject:?}; `keelet explain` shows what it waits for");
                render(&pod::Report::new(&self.pods.find(namespace, name).ok_or_else(unknown)?), as_json)
            }
            _ => Err(format!("{subject:?} is neither NAMESPACE/POD nor service/NAMESPACE/NAME")),
        }
    }
}

fn render(report: &(impl Serialize + Display), as_json: bool) -> Answer {
    match as_json {
        true => serde_json::to_string_pretty(report).map(|json| json + "\n").map_err(|error| error.to_string()),
        false => Ok(report.to_string()),
    }
}
