//! What a switch has to do, and the files through which the pod hands that to the trial. They last through a reboot, and
//! the trial removes them at its end.

use std::io;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use keelet_host::{IoContext, files};
use serde::{Deserialize, Serialize};

use crate::cli::systemctl::{property, systemctl};

pub const TRIAL_SERVICE: &str = "keelet-switch.service";
/// What the trial prints, for the pod to pass on.
pub const TRIAL_LOG: &str = "/run/keelet-switch.log";
/// The flags that only keelet gets. `systemd/keelet.service` reads the file.
pub const FLAGS_FILE: &str = "/etc/default/keelet";
/// A copy of the pod's program, so that the plan is read by the release that wrote it.
const TRIAL_PROGRAM: &str = "/usr/local/bin/keelet-switch";
const TRIAL_UNIT: &str = "/etc/systemd/system/keelet-switch.service";
const PLAN_FILE: &str = "/etc/keelet-switch.json";

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub enum Agent {
    Keelet,
    Kubelet,
}

#[derive(Deserialize, Serialize)]
pub struct Plan {
    pub to: Agent,
    /// The keelet that `kubelet.service` is to run, or has run so far.
    pub keelet: PathBuf,
    /// The new content of [`FLAGS_FILE`], if it gets one, and its content before.
    pub flags_file: Option<String>,
    pub previous_flags_file: Option<String>,
    pub node_name: String,
    pub kubeconfig: PathBuf,
    /// How long the node has to come up.
    pub timeout_seconds: u64,
}

impl Agent {
    pub fn name(self) -> &'static str {
        match self {
            Self::Keelet => "keelet",
            Self::Kubelet => "the kubelet",
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Keelet => Self::Kubelet,
            Self::Kubelet => Self::Keelet,
        }
    }
}

impl Plan {
    /// Installs and enables the trial's service, which runs `program`.
    pub fn hand_over(&self, program: &[u8]) -> Result<()> {
        let unit = format!(
            "[Unit]\n\
             Description=Switches the node's agent, and goes back if the node does not come up\n\
             After=network-online.target\n\n\
             [Service]\n\
             Type=oneshot\n\
             ExecStart={TRIAL_PROGRAM} switch-trial\n\
             StandardOutput=append:{TRIAL_LOG}\n\n\
             [Install]\n\
             WantedBy=multi-user.target\n"
        );
        files::make_parent_dirs(TRIAL_PROGRAM.as_ref(), 0o755)?;
        files::remove_file(TRIAL_LOG.as_ref())?;
        files::write_durably(TRIAL_PROGRAM.as_ref(), program, 0o755)?;
        let runs = Command::new(TRIAL_PROGRAM).arg("--version").output().is_ok_and(|output| output.status.success());
        ensure!(runs, "the image's keelet does not run on this node; take the image of a static build");
        files::write_durably(PLAN_FILE.as_ref(), &serde_json::to_vec(self)?, 0o600)?;
        files::write_durably(TRIAL_UNIT.as_ref(), unit.as_bytes(), 0o644)?;
        systemctl(&["enable", TRIAL_SERVICE]).map(drop)
    }

    pub fn is_under_way() -> Result<bool> {
        Ok(property(TRIAL_SERVICE, "ActiveState")? == "activating")
    }

    pub fn read() -> Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(PLAN_FILE).on("read", PLAN_FILE)?)?)
    }

    pub fn remove() -> Result<()> {
        systemctl(&["disable", "--no-reload", TRIAL_SERVICE])?;
        Ok([TRIAL_UNIT, PLAN_FILE, TRIAL_PROGRAM].iter().try_for_each(|path| files::remove_file(path.as_ref()))?)
    }
}

/// `None` removes the file.
pub fn set_flags_file(content: Option<&str>) -> io::Result<()> {
    let Some(content) = content else { return files::remove_file(FLAGS_FILE.as_ref()) };
    files::make_parent_dirs(FLAGS_FILE.as_ref(), 0o755)?;
    files::write_durably(FLAGS_FILE.as_ref(), content.as_bytes(), 0o644)
}
