//! `keelet activate` and `keelet deactivate`, which set whether `kubelet.service` and the `kubelet` on PATH run keelet.
//!
//! They touch only `/etc` and `/usr/local`, which take precedence over what upstream's packages install, and which
//! those packages' upgrades leave alone.

use std::path::{Path, PathBuf};
use std::process::Command as Process;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgMatches, Command};
use keelet_host::{IoContext, files, if_present};

use super::systemctl::{property, systemctl};

pub const SERVICE: &str = "kubelet.service";
const LINK: &str = "/usr/local/bin/kubelet";
const UNIT: &str = "/etc/systemd/system/kubelet.service";
/// This drop-in sorts just after kubeadm's own. It is written first and removed last, so it also tells that keelet is
/// active.
const DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/11-keelet.conf";

const UNIT_TEXT: &str = include_str!("../../systemd/keelet.service");
const DROP_IN_TEXT: &str = include_str!("../../systemd/11-keelet.conf");
const HEADER: &str =
    "# Written by `keelet activate`, format 1. `keelet deactivate` removes it. Put changes in a drop-in.\n";

pub fn activate_command() -> Command {
    Command::new("activate").about("Make kubelet.service and the kubelet on PATH mean keelet. Pods keep running")
}

pub fn deactivate_command() -> Command {
    Command::new("deactivate").about("Undo keelet activate. Pods keep running")
}

pub fn activate(_: ArgMatches) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root can replace {SERVICE}");
    let program = std::env::current_exe()?;
    ensure!(program.ends_with("keelet"), "{} must be named keelet for this", program.display());
    activate_with(&program)
}

/// Installs keelet's unit, drop-in and link, with a backup of what they replace. It can be run again after a failure.
pub fn activate_with(program: &Path) -> Result<()> {
    let is_new = !Path::new(DROP_IN).exists();
    if is_new && is_systemd_running() {
        ensure_no_flags_are_lost()?;
    }
    let is_only_unit = is_new && !service_exists();
    write(DROP_IN, DROP_IN_TEXT)?;
    back_up(LINK)?;
    link(program)?;
    back_up(UNIT)?;
    write(UNIT, UNIT_TEXT)?;
    if is_only_unit {
        systemctl(&["enable", SERVICE])?;
    }
    if is_systemd_running() {
        systemctl(&["daemon-reload"])?;
        ensure!(
            exec_start()?.first().is_some_and(|program| program == LINK),
            "a drop-in still makes {SERVICE} run another program; take ExecStart out of it, and activate again \
             (systemctl cat kubelet shows them all)"
        );
        restart_if_running()?;
    }
    println!("{SERVICE} and {LINK} now mean keelet.");
    Ok(())
}

/// Restores the backups, and leaves the service as enabled and as running as it was.
pub fn restore_kubelet() -> Result<()> {
    if !Path::new(DROP_IN).exists() {
        println!("keelet is not active as {SERVICE}.");
        return Ok(());
    }
    ensure!(rustix::process::geteuid().is_root(), "only root can restore {SERVICE}");
    let was_enabled = systemctl(&["is-enabled", SERVICE]).is_ok();
    let was_running = is_systemd_running() && property(SERVICE, "ActiveState")?.starts_with("activ");
    // It stops under keelet's unit, whose KillMode spares the helpers of mounts.
    if was_running {
        systemctl(&["stop", SERVICE])?;
    }
    if was_enabled {
        systemctl(&["disable", SERVICE])?;
    }
    [UNIT, LINK, DROP_IN].into_iter().try_for_each(restore)?;
    // This removes the directory of drop-ins only if it is empty.
    fs::remove_dir(Path::new(DROP_IN).with_file_name("")).ok();
    if is_systemd_running() {
        systemctl(&["daemon-reload"])?;
    }
    if !service_exists() {
        println!("There is no other {SERVICE}. The pods keep running, with no agent to look after them.");
        return Ok(());
    }
    for (verb, _) in [("enable", was_enabled), ("start", was_running)].into_iter().filter(|(_, is_needed)| *is_needed) {
        systemctl(&[verb, SERVICE])?;
    }
    println!("{SERVICE} is what it was before keelet.");
    Ok(())
}

/// Returns the keelet that is active. Fails if there is none, or no kubelet's service to go back to.
pub fn replaced_kubelet_by() -> Result<PathBuf> {
    ensure!(is_written_by_keelet(LINK), "keelet was not activated on this node, so switch it by hand");
    let packaged = ["/usr/lib", "/lib"].map(|dir| Path::new(dir).join("systemd/system").join(SERVICE));
    ensure!(
        packaged.iter().chain([&backup_path(UNIT)]).any(|unit| unit.exists()),
        "the node has no other {SERVICE} to go back to"
    );
    Ok(fs::read_link(LINK).on("read", LINK)?)
}

pub fn is_service_active() -> Result<bool> {
    Ok(is_systemd_running() && property(SERVICE, "ActiveState")? == "active")
}

/// Fails if the service has flags outside kubeadm's variables, because keelet's unit passes only those variables.
fn ensure_no_flags_are_lost() -> Result<()> {
    let passed: Vec<&str> = DROP_IN_TEXT.split_whitespace().collect();
    if let Some(flag) = exec_start()?.iter().skip(1).find(|word| !passed.contains(&word.as_str())) {
        bail!("{SERVICE} passes {flag}, which would be lost; move it to KUBELET_EXTRA_ARGS in /etc/default/kubelet");
    }
    Ok(())
}

/// Restarts only an active service. One that waits for kubeadm's configuration keeps failing, which is no error here.
fn restart_if_running() -> Result<()> {
    if is_service_active()? {
        let hint = "keelet did not start; journalctl -u kubelet says why, and keelet deactivate goes back";
        systemctl(&["restart", SERVICE]).context(hint)?;
    }
    Ok(())
}

fn write(path: &str, text: &str) -> io::Result<()> {
    files::make_parent_dirs(path.as_ref(), 0o755)?;
    files::write_durably(Path::new(path), format!("{HEADER}{text}").as_bytes(), 0o644)
}

fn link(program: &Path) -> io::Result<()> {
    let link = Path::new(LINK);
    let draft = Path::new(LINK).with_added_extension("draft");
    files::make_parent_dirs(link, 0o755)?;
    files::remove_file(&draft)?;
    std::os::unix::fs::symlink(program, &draft).on("create", &draft)?;
    files::rename_durably(&draft, link)
}

/// Whether `keelet activate` has written the file.
fn is_written_by_keelet(path: &str) -> bool {
    match path {
        LINK => fs::read_link(path).is_ok_and(|target| target.ends_with("keelet")),
        _ => fs::read_to_string(path).is_ok_and(|text| text.starts_with("# Written by `keelet activate`")),
    }
}

fn backup_path(path: &str) -> PathBuf {
    Path::new(path).with_added_extension("before-keelet")
}

fn back_up(path: &str) -> io::Result<()> {
    if is_written_by_keelet(path) {
        Ok(())
    } else {
        if_present(files::rename_durably(Path::new(path), &backup_path(path))).map(drop)
    }
}

fn restore(path: &str) -> io::Result<()> {
    if is_written_by_keelet(path) {
        files::remove_file(Path::new(path))?;
    }
    // A file that someone has put in its place since is newer than the backup, so it stays.
    if fs::symlink_metadata(path).is_err() {
        if_present(files::rename_durably(&backup_path(path), Path::new(path)))?;
    }
    Ok(())
}

/// Returns false while an image is being built. The switch then takes effect at boot.
fn is_systemd_running() -> bool {
    Path::new("/run/systemd/system").exists()
}

fn service_exists() -> bool {
    let state = Process::new("systemctl").args(["is-enabled", SERVICE]).output();
    state.is_ok_and(|state| !matches!(state.stdout.trim_ascii(), b"" | b"not-found"))
}

/// Returns the words of the service's `ExecStart`, with its variables unexpanded.
fn exec_start() -> Result<Vec<String>> {
    let shown = property(SERVICE, "ExecStart")?;
    let words = shown.split(" ; ").find_map(|part| part.strip_prefix("argv[]=")).unwrap_or_default();
    Ok(words.split_whitespace().map(Into::into).collect())
}
