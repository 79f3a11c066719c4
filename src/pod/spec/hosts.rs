//! Generates a pod's hostname and its `/etc/hosts`.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use keelet_host::{files, if_present};
use keelet_model::Pod;

use super::Error;

const STANDARD_ENTRIES: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    fe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

fn short_name(pod: &Pod) -> &str {
    let usual = if pod.spec.hostname.is_empty() { &pod.meta.name } else { &pod.spec.hostname };
    let name = pod.spec.hostname_override.as_ref().unwrap_or(usual);
    name[..name.floor_char_boundary(63)].trim_end_matches(['-', '.'])
}

fn qualified_name(pod: &Pod, cluster_domain: &str) -> Option<String> {
    let subdomain =
        Some(&pod.spec.subdomain).filter(|name| !name.is_empty() && pod.spec.hostname_override.is_none())?;
    Some(format!("{}.{subdomain}.{}.svc.{cluster_domain}", short_name(pod), pod.meta.namespace))
}

/// Returns the hostname of the pod's UTS namespace. It is empty for a pod on the host's network, which has the node's.
pub fn kernel_hostname(pod: &Pod, cluster_domain: &str) -> Result<String, Error> {
    match qualified_name(pod, cluster_domain).filter(|_| pod.spec.set_hostname_as_fqdn) {
        _ if pod.spec.host_network => Ok(String::new()),
        Some(name) if name.len() > 64 => Err(Error::FqdnTooLong(name)),
        Some(name) => Ok(name),
        None => Ok(short_name(pod).into()),
    }
}

/// Returns the content of `/etc/hosts`. A pod on the host's network gets the node's file, plus its aliases.
pub async fn content(pod: &Pod, cluster_domain: &str, ips: &[IpAddr]) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    if pod.spec.host_network {
        text.extend(b"# Kubernetes-managed hosts file (host network).\n");
        text.extend(if_present(tokio::fs::read("/etc/hosts").await)?.unwrap_or_default());
    } else {
        let names = qualified_name(pod, cluster_domain).map(|name| name + "\t").unwrap_or_default() + short_name(pod);
        text.extend(format!("# Kubernetes-managed hosts file.\n{STANDARD_ENTRIES}").bytes());
        text.extend(ips.iter().flat_map(|ip| format!("{ip}\t{names}\n").into_bytes()));
    }
    if !pod.spec.host_aliases.is_empty() {
        text.extend(b"\n# Entries added by HostAliases.\n");
        text.extend(
            pod.spec
                .host_aliases
                .iter()
                .flat_map(|alias| format!("{}\t{}\n", alias.ip, alias.hostnames.join("\t")).into_bytes()),
        );
    }
    Ok(text)
}

/// Writes the file only if it differs, because running containers have it mounted and would see it empty for a moment.
/// They can also write to it, so its size and type are not trusted.
pub fn write(path: &Path, text: &[u8]) -> io::Result<()> {
    if files::has_content(path, text) {
        return Ok(());
    }
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        files::remove_file(path)?;
    }
    files::write(path, text, 0o644).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_has_grown_or_become_a_link_is_written_anew() {
        let dir = tempfile::tempdir().unwrap();
        let [grown, link, target] = ["grown", "link", "target"].map(|name| dir.path().join(name));
        files::write(&grown, b"text", 0o644).unwrap().set_len(1 << 40).unwrap();
        std::fs::write(&target, "kept").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        write(&grown, b"text").unwrap();
        write(&link, b"text").unwrap();
        assert_eq!([grown, link, target].map(|path| files::read_text(path).unwrap()), ["text", "text", "kept"]);
    }

    #[test]
    fn hostnames_fit_the_kernel() {
        let mut pod = Pod::sample("{subdomain: d, setHostnameAsFQDN: true}");
        assert_eq!(kernel_hostname(&pod, "c").unwrap(), "p.d.ns.svc.c");
        pod.meta.name = format!("{}-tail", "a".repeat(62));
        assert!(kernel_hostname(&pod, "c").unwrap_err().to_string().contains("64"));
        pod.spec.set_hostname_as_fqdn = false;
        assert_eq!(kernel_hostname(&pod, "c").unwrap(), "a".repeat(62));
    }
}
