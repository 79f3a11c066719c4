//! The label for a `context=` mount, which spares the runtime from relabelling every file.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use keelet_host::files::read_text;
use keelet_host::mounts::namespace::on_host;
use keelet_model::{Pod, SelinuxOptions};

use super::error::Error;

/// Returns `None` if the runtime has to relabel, because only the runtime knows the level of a pod that names none.
pub async fn mount_label(pod: &Pod, volume: &str) -> Result<Option<String>, Error> {
    if pod.spec.security_context.se_linux_change_policy == "Recursive" {
        return Ok(None);
    }
    let users = pod.containers().filter(|(_, one)| one.volume_mounts.iter().any(|mount| mount.name == volume));
    let options: Vec<_> =
        users.map(|(_, one)| pod.effective_security_context(one).se_linux_options.unwrap_or_default()).collect();
    if options.iter().all(|options| options.level.is_empty()) {
        return Ok(None);
    }
    let default = on_host(|| default_label("/etc/selinux".as_ref())).await?;
    let mut labels = options.iter().map(|options| label(&default, options)).collect::<Result<BTreeSet<_>, _>>()?;
    match labels.len() {
        1 => Ok(labels.pop_first()),
        _ => Err(Error::Invalid(format!("its containers have different SELinux labels, {labels:?}; give them one"))),
    }
}

/// Reads the policy's label for the files of containers.
fn default_label(dir: &Path) -> io::Result<String> {
    let setting = |file: &Path, key: &str| {
        let text = read_text(file)?;
        let found = text.lines().filter_map(|line| line.split_once('=')).find(|(name, _)| name.trim() == key);
        let value = found.map(|(_, value)| value.trim().trim_matches('"').to_owned());
        value.ok_or_else(|| io::Error::other(format!("{} does not set {key}", file.display())))
    };
    let policy = setting(&dir.join("config"), "SELINUXTYPE")?;
    setting(&dir.join(policy).join("contexts/lxc_contexts"), "file")
}

/// Files take a process's user and level, but keep their own role and type.
fn label(default: &str, options: &SelinuxOptions) -> Result<String, Error> {
    let mut parts = default.splitn(4, ':');
    let [user, role, kind] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let label =
        format!("{}:{role}:{kind}:{}", if options.user.is_empty() { user } else { &options.user }, options.level);
    // A quote would end the label, and let a pod add mount options.
    match label.chars().all(|c| c.is_ascii_alphanumeric() || "_-.,:".contains(c)) {
        true => Ok(label),
        false => Err(Error::Invalid(format!("seLinuxOptions: {label:?} is not a label"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_comes_from_the_policy_and_the_pod() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("targeted/contexts")).unwrap();
        std::fs::write(dir.path().join("config"), "# SELINUXTYPE=mls\r\nSELINUXTYPE=targeted \r\n").unwrap();
        let contexts = "ro_file = \"a:b:c:s0\"\nfile = \"system_u:object_r:container_file_t:s0\"\n";
        std::fs::write(dir.path().join("targeted/contexts/lxc_contexts"), contexts).unwrap();
        let default = default_label(dir.path()).unwrap();
        let at = |level: &str| {
            label(&default, &SelinuxOptions { level: level.into(), r#type: "spc_t".into(), ..Default::default() })
        };
        assert_eq!(at("s0:c1,c2").unwrap(), "system_u:object_r:container_file_t:s0:c1,c2");
        assert!(at("s0\",suid,x=\"").is_err());
    }
}
