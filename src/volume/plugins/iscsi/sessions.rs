//! iSCSI sessions and their disks, as sysfs shows them. It needs no udev.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use keelet_host::block::devices::attribute;
use keelet_host::files::names_in;
use keelet_host::{IoContext, blocking};

const SESSIONS: &str = "/sys/class/iscsi_session";
const CONNECTIONS: &str = "/sys/class/iscsi_connection";

/// A session between this node and one portal of a target.
#[derive(Clone, Debug)]
pub struct Session {
    pub id: String,
    pub portal: String,
    pub iface: String,
    pub initiator: String,
    /// This is false while the connection is lost. iscsid then keeps trying to log in.
    pub is_logged_in: bool,
    /// `HOST:0:TARGET`, the start of its devices' SCSI addresses.
    address: String,
    dir: PathBuf,
}

/// Returns the normal spelling of a portal, which a volume, iscsiadm and the kernel each write in their own way.
pub fn portal(host: &str, port: &str) -> String {
    let host = host.trim_matches(['[', ']']);
    match host.parse() {
        Ok(IpAddr::V6(address)) => format!("[{address}]:{port}"),
        _ => format!("{host}:{port}"),
    }
}

/// Like [`portal`], for a text `HOST` or `HOST:PORT`.
pub fn normalize_portal(written: &str) -> String {
    let has_port = |(host, _): &(&str, &str)| host.ends_with(']') || !host.contains(':');
    let (host, port) = written.rsplit_once(':').filter(has_port).unwrap_or((written, "3260"));
    portal(host, port)
}

/// Returns the sessions with one target.
pub async fn sessions_of(iqn: &str) -> io::Result<Vec<Session>> {
    let iqn = iqn.to_owned();
    blocking(move || of_target(&iqn)).await
}

fn of_target(iqn: &str) -> io::Result<Vec<Session>> {
    let mut found = Vec::new();
    for name in names_in(SESSIONS.as_ref())? {
        let class_dir = Path::new(SESSIONS).join(&name);
        match read(&class_dir, name.trim_start_matches("session"), iqn) {
            // The session was another target's, and has just ended.
            Err(_) if !class_dir.exists() => {}
            session => found.extend(session?),
        }
    }
    Ok(found)
}

fn read(class_dir: &Path, id: &str, iqn: &str) -> io::Result<Option<Session>> {
    if !attribute(class_dir, "targetname")?.eq_ignore_ascii_case(iqn) {
        return Ok(None);
    }
    let connection = Path::new(CONNECTIONS).join(format!("connection{id}:0"));
    let dir = std::fs::canonicalize(class_dir.join("device")).on("resolve", class_dir)?;
    let host = dir.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    Ok(Some(Session {
        id: id.into(),
        portal: portal(&attribute(&connection, "persistent_address")?, &attribute(&connection, "persistent_port")?),
        iface: attribute(class_dir, "ifacename")?,
        initiator: attribute(class_dir, "initiatorname")?,
        is_logged_in: attribute(class_dir, "state")? == "LOGGED_IN",
        address: format!("{}:0:{}", host.trim_start_matches("host"), attribute(class_dir, "target_id")?),
        dir,
    }))
}

impl Session {
    fn target_dir(&self) -> PathBuf {
        self.dir.join(format!("target{}", self.address))
    }

    fn lun_dir(&self, lun: u32) -> PathBuf {
        self.target_dir().join(format!("{}:{lun}", self.address))
    }

    /// Looks for this LUN alone, and returns whether the target has it.
    pub fn scan(&self, lun: u32) -> io::Result<bool> {
        let (host, rest) = self.address.split_once(':').unwrap_or_default();
        let path = format!("/sys/class/scsi_host/host{host}/scan");
        std::fs::write(&path, format!("{} {lun}", rest.replace(':', " "))).on("write", path)?;
        Ok(self.lun_dir(lun).exists())
    }

    /// Returns the name of the LUN's disk, such as `sda`, once the kernel has made one.
    pub fn disk(&self, lun: u32) -> io::Result<Option<String>> {
        Ok(names_in(&self.lun_dir(lun).join("block"))?.pop())
    }

    pub fn has_disks(&self) -> io::Result<bool> {
        let luns = names_in(&self.target_dir())?;
        Ok(luns.iter().any(|lun| self.target_dir().join(lun).join("block").exists()))
    }

    /// Writes 1 to an attribute of the LUN's SCSI device, if there is one. `action` is `rescan` or `delete`.
    pub fn write_device_attribute(&self, lun: u32, action: &str) -> io::Result<()> {
        let path = self.lun_dir(lun).join(action);
        if path.exists() { std::fs::write(&path, "1").on("write", path) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_portal_has_one_spelling() {
        assert_eq!(["san", "san:3260", "10.0.0.1:1"].map(normalize_portal), ["san:3260", "san:3260", "10.0.0.1:1"]);
        for written in ["fd00::1", "[fd00::1]", "[fd00:0::0001]:3260"] {
            assert_eq!(normalize_portal(written), portal("fd00::1", "3260"));
        }
    }
}
