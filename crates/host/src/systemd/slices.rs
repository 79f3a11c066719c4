//! Creates and stops slices through systemd's D-Bus API.

use std::io;
use std::time::Duration;

use tokio::sync::Mutex;
use zbus::zvariant::DynamicType;
use zbus::{Connection, Variant};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A client of systemd. It connects on first use, and again after the bus has restarted.
#[derive(Default)]
pub struct Systemd {
    connection: Mutex<Option<Connection>>,
}

impl Systemd {
    /// Creates a slice with these limits, or updates it if it exists. Its cgroup appears a moment later.
    pub async fn ensure_slice(&self, slice: &str, limits: &[(&'static str, u64)]) -> io::Result<()> {
        let accounting =
            ["MemoryAccounting", "CPUAccounting", "TasksAccounting"].map(|name| (name, Variant::from(true)));
        let mut properties: Vec<(&str, Variant)> = limits.iter().map(|&(name, value)| (name, value.into())).collect();
        properties.extend(accounting);
        // Without this, systemd would stop the slice, and the pods in it, early in a shutdown.
        properties.push(("DefaultDependencies", false.into()));
        let no_other_units: &[(&str, &[(&str, Variant)])] = &[];
        let is_created = self
            .call("StartTransientUnit", slice, &(slice, "replace", &properties, no_other_units), "UnitExists")
            .await?;
        if !is_created {
            self.call("StartUnit", slice, &(slice, "replace"), "").await?;
            properties.pop();
            self.call("SetUnitProperties", slice, &(slice, true, &properties), "").await?;
        }
        Ok(())
    }

    pub async fn stop_slice(&self, slice: &str) -> io::Result<()> {
        self.call("StopUnit", slice, &(slice, "replace"), "NoSuchUnit").await.map(drop)
    }

    /// Returns false if systemd answers with the error named `expected`.
    async fn call<B>(&self, method: &str, unit: &str, body: &B, expected: &str) -> io::Result<bool>
    where
        B: serde::Serialize + DynamicType,
    {
        let service = "org.freedesktop.systemd1";
        let manager = "org.freedesktop.systemd1.Manager";
        let attempt = async {
            self.connect()
                .await?
                .call_method(Some(service), "/org/freedesktop/systemd1", Some(manager), method, body)
                .await
        };
        let cause = match tokio::time::timeout(TIMEOUT, attempt).await {
            Ok(Ok(_)) => return Ok(true),
            Ok(Err(zbus::Error::MethodError(name, ..))) if name.rsplit('.').next() == Some(expected) => {
                return Ok(false);
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {TIMEOUT:?}"),
        };
        *self.connection.lock().await = None;
        Err(io::Error::other(format!("systemd's {method} for {unit} failed: {cause}")))
    }

    async fn connect(&self) -> zbus::Result<Connection> {
        let mut slot = self.connection.lock().await;
        match &*slot {
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot.insert(Connection::system().await?).clone()),
        }
    }
}
