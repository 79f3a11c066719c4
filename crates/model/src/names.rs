//! The syntax of Kubernetes' names, labels, paths, sysctls and IP addresses.

use std::net::IpAddr;

/// Whether the text begins and ends with an `is_edge` character, and holds only those and the characters of `inner`.
fn is_word(text: &str, inner: &str, is_edge: fn(char) -> bool) -> bool {
    text.starts_with(is_edge) && text.ends_with(is_edge) && text.chars().all(|c| is_edge(c) || inner.contains(c))
}

fn is_dns_word(text: &str) -> bool {
    is_word(text, "-", |c| c.is_ascii_lowercase() || c.is_ascii_digit())
}

pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_dns_word(text)
}

pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_word)
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= 63 && is_word(text, "-_.", |c| c.is_ascii_alphanumeric()))
}

/// Whether this is a valid key for a label or a taint: `name` or `domain/name`.
pub fn is_qualified_name(text: &str) -> bool {
    let (domain, name) = text.split_once('/').unwrap_or(("none", text));
    is_dns_subdomain(domain) && !name.is_empty() && is_label_value(name)
}

/// Whether a path stays below the directory that it is joined to. Symlinks are not considered.
pub fn is_descending_path(path: &str) -> bool {
    !path.starts_with('/') && !path.split('/').any(|part| part == "..")
}

/// A kind of namespace that has sysctls of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelNamespace {
    Ipc,
    Net,
}

/// Converts a sysctl's name to the form with dots. In the form with slashes, dots and slashes swap roles.
pub fn dotted_sysctl(name: &str) -> String {
    let slashed = name.chars().find(|c| matches!(c, '.' | '/')) == Some('/');
    let swap = |c| match c {
        '.' if slashed => '/',
        '/' if slashed => '.',
        other => other,
    };
    name.chars().map(swap).collect()
}

/// Returns the namespace that confines a dotted sysctl name or prefix. `None` means that it may affect the node.
pub fn sysctl_namespace(name: &str) -> Option<KernelNamespace> {
    let ipc = ["sem", "shm", "shmall", "shmmax", "shmmni", "shm_rmid_forced", "msg", "msgmax", "msgmnb", "msgmni"];
    match name.split_once('.')? {
        ("net", _) => Some(KernelNamespace::Net),
        ("fs", rest) if rest.starts_with("mqueue.") => Some(KernelNamespace::Ipc),
        ("kernel", rest) if ipc.contains(&rest) => Some(KernelNamespace::Ipc),
        _ => None,
    }
}

/// Parses an IP address as Kubernetes does: an octet may have leading zeros, and is still decimal.
pub fn ip_address(text: &str) -> Option<IpAddr> {
    let padded = || {
        let octets: Vec<u8> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        <[u8; 4]>::try_from(octets).ok().map(Into::into)
    };
    text.parse().ok().or_else(padded).map(|ip: IpAddr| ip.to_canonical())
}
