//! Runs `iscsiadm`, and parses what it prints.

use std::io;
use std::time::Duration;

use keelet_host::process::tool::{Tool, ToolLockFile};

use super::chap::Credentials;
use super::sessions;

const NO_SESSION: i32 = 2;
const ALREADY_EXISTS: i32 = 15;
const NO_RECORDS: i32 = 21;
const DISCOVERY_DEADLINE: Duration = Duration::from_secs(12);

/// With these settings, nothing logs in at boot or scans LUNs by itself. keelet and the kubelet set them on each node
/// record that they make, so they also tell such a record from one of the host's.
const OWN_RECORD_SETTINGS: [(&str, &str); 2] = [("node.startup", "manual"), ("node.session.scan", "manual")];

type Settings = Vec<(String, String)>;

/// An entry in open-iscsi's database of targets.
#[derive(Debug, PartialEq)]
pub struct NodeRecord {
    pub portal: String,
    pub iface: String,
    pub is_own: bool,
}

/// Runs `iscsiadm` for one target, under a volume's tool lock.
pub struct Iscsiadm<'a> {
    pub tool_lock: ToolLockFile,
    pub iqn: &'a str,
}

impl Iscsiadm<'_> {
    fn mode(&self, mode: &str) -> Tool {
        self.tool_lock.tool("iscsiadm").arg(format!("--mode={mode}"))
    }

    fn discovery(&self, portal: &str) -> Tool {
        self.mode("discoverydb").args(["--type=sendtargets", &format!("--portal={portal}")])
    }

    fn node(&self, portal: &str, iface: &str) -> Tool {
        self.mode("node").args([
            format!("--targetname={}", self.iqn),
            format!("--portal={portal}"),
            format!("--interface={iface}"),
        ])
    }

    fn iface(&self, name: &str) -> Tool {
        self.mode("iface").arg(format!("--interface={name}"))
    }

    pub async fn node_records(&self) -> io::Result<Vec<NodeRecord>> {
        let show = self.mode("node").args([&format!("--targetname={}", self.iqn), "--op=show"]);
        Ok(node_records(&show.outcome().await?.require_exit_code(&[0, NO_RECORDS])?))
    }

    pub async fn discovery_portals(&self) -> io::Result<Vec<String>> {
        let list = self.mode("discoverydb").outcome().await?.require_exit_code(&[0, NO_RECORDS])?;
        Ok(list
            .lines()
            .filter_map(|line| line.strip_suffix(" via sendtargets"))
            .map(sessions::normalize_portal)
            .collect())
    }

    pub async fn add_discovery(&self, portal: &str, chap: &Credentials) -> io::Result<()> {
        self.discovery(portal).arg("--op=new").run().await?;
        chap.store(self.discovery(portal), "send_targets").await
    }

    pub async fn remove_discovery(&self, portal: &str) -> io::Result<()> {
        self.discovery(portal).arg("--op=delete").outcome().await?.require_exit_code(&[0, NO_RECORDS]).map(drop)
    }

    /// Returns the target's portal group. It stores nothing, so the records of other targets stay as they are.
    pub async fn discover(&self, portal: &str, iface: &str) -> io::Result<String> {
        let discover =
            self.discovery(portal).args([&format!("--interface={iface}"), "--op=nonpersistent", "--discover"]);
        let list = discover.killed_after(DISCOVERY_DEADLINE).outcome().await?.require_exit_code(&[0, NO_RECORDS])?;
        let own =
            list.lines().filter_map(|line| line.split_once(' ')).filter(|(_, iqn)| iqn.eq_ignore_ascii_case(self.iqn));
        let nearest = own
            .filter_map(|(at, _)| at.rsplit_once(','))
            .max_by_key(|(at, _)| sessions::normalize_portal(at) == portal);
        nearest
            .map(|(_, group)| group.into())
            .ok_or_else(|| io::Error::other(format!("it does not offer {}", self.iqn)))
    }

    pub async fn add_node(&self, portal: &str, group: &str, iface: &str, chap: Option<&Credentials>) -> io::Result<()> {
        self.node(&format!("{portal},{group}"), iface).arg("--op=new").run().await?;
        let more = [("node.conn[0].startup", "manual"), ("node.session.initial_login_retry_max", "1")];
        let settings =
            OWN_RECORD_SETTINGS.iter().chain(&more).map(|(name, value)| (name.to_string(), value.to_string()));
        update(self.node(portal, iface), &settings.collect()).await?;
        match chap {
            Some(chap) => chap.store(self.node(portal, iface), "nodes").await,
            None => Ok(()),
        }
    }

    pub async fn remove_node(&self, portal: &str, iface: &str) -> io::Result<()> {
        self.node(portal, iface).arg("--op=delete").outcome().await?.require_exit_code(&[0, NO_RECORDS]).map(drop)
    }

    pub async fn log_in(&self, portal: &str, iface: &str) -> io::Result<()> {
        self.node(portal, iface).arg("--login").outcome().await?.require_exit_code(&[0, ALREADY_EXISTS]).map(drop)
    }

    pub async fn log_out(&self, session: &str) -> io::Result<()> {
        let log_out = self.mode("session").args([&format!("--sid={session}"), "--logout"]);
        log_out.outcome().await?.require_exit_code(&[0, NO_SESSION, NO_RECORDS]).map(drop)
    }

    /// Copies an iface under a new name. If `initiator` is empty, the copy keeps the original's initiator name.
    pub async fn clone_iface(&self, original: &str, name: &str, initiator: &str) -> io::Result<()> {
        let shown = self.iface(original).arg("--op=show").run().await?;
        let is_copied = |(key, value): &(&str, &str)| {
            let is_replaced =
                *key == "iface.iscsi_ifacename" || (*key == "iface.initiatorname" && !initiator.is_empty());
            key.starts_with("iface.") && !is_replaced && !["<empty>", "0"].contains(value)
        };
        let own = (!initiator.is_empty()).then_some(("iface.initiatorname", initiator));
        let settings = fields(&shown).filter(is_copied).chain(own).map(|(key, value)| (key.into(), value.into()));
        self.iface(name).arg("--op=new").outcome().await?.require_exit_code(&[0, ALREADY_EXISTS])?;
        update(self.iface(name), &settings.collect()).await
    }

    pub async fn remove_iface(&self, name: &str) -> io::Result<()> {
        let listed = self.mode("iface").outcome().await?.require_exit_code(&[0, NO_RECORDS])?;
        if listed.lines().any(|line| line.split(' ').next() == Some(name)) {
            self.iface(name).arg("--op=delete").run().await?;
        }
        Ok(())
    }
}

/// Changes settings of a record. They become arguments of a process, so they must not be secret.
async fn update(record: Tool, settings: &Settings) -> io::Result<()> {
    let pairs = settings.iter().flat_map(|(name, value)| [format!("--name={name}"), format!("--value={value}")]);
    record.arg("--op=update").args(pairs).run().await.map(drop)
}

fn fields(record: &str) -> impl Iterator<Item = (&str, &str)> {
    record.lines().filter_map(|line| line.split_once(" = "))
}

fn node_records(shown: &str) -> Vec<NodeRecord> {
    let records = shown.split("# BEGIN RECORD").filter_map(|record| {
        let value = |name: &str| fields(record).find(|(key, _)| *key == name).map(|(_, value)| value);
        Some(NodeRecord {
            portal: sessions::portal(value("node.conn[0].address")?, value("node.conn[0].port")?),
            iface: value("iface.iscsi_ifacename")?.into(),
            is_own: OWN_RECORD_SETTINGS.iter().all(|(name, mark)| value(name) == Some(mark)),
        })
    });
    records.collect()
}
