//! Resolves host names as the host's own programs do, also in a static build.
//!
//! A static program has the sources `files` and `dns` built in. Any other in `nsswitch.conf`, such as `resolve` or
//! `myhostname`, is a library that needs the host's own C library, so the host's `getent` is asked then.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::process::Command;

use crate::process::command;
use crate::{blocking, files};

const GETENT_TIMEOUT: Duration = Duration::from_secs(30);

/// `host` is a name or an address.
pub async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![(ip, port).into()]);
    }
    if is_static() && blocking(|| files::read_text("/etc/nsswitch.conf")).await.is_ok_and(|text| needs_library(&text)) {
        return Ok(ask_getent(host).await?.into_iter().map(|ip| (ip, port).into()).collect());
    }
    Ok(tokio::net::lookup_host((host, port)).await?.collect())
}

/// Keeps a static program from loading the host's libraries to find root's home directory. Call this before any thread
/// starts.
pub fn read_users_from_files_only() {
    #[cfg(target_env = "gnu")]
    if is_static() {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, sources: *const libc::c_char) -> libc::c_int;
        }
        // SAFETY: both are valid strings, and no other thread looks anything up yet.
        unsafe { __nss_configure_lookup(c"passwd".as_ptr(), c"files".as_ptr()) };
    }
}

fn is_static() -> bool {
    // SAFETY: it only reads a number, which is the address of the dynamic loader.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}

fn needs_library(nsswitch: &str) -> bool {
    let lines = nsswitch.lines().filter_map(|line| line.split('#').next()?.trim().strip_prefix("hosts"));
    // An action, such as `[NOTFOUND=return]`, is no source.
    let sources = lines.flat_map(|line| line.split(['[', ']']).step_by(2));
    sources.flat_map(|part| part.split([':', ' ', '\t'])).any(|source| !["", "files", "dns"].contains(&source))
}

async fn ask_getent(host: &str) -> io::Result<Vec<IpAddr>> {
    let answer = command::query(Command::new("getent").args(["ahosts", "--", host]), &[], GETENT_TIMEOUT).await;
    let answer = answer.map_err(|error| io::Error::other(format!("the node knows no address of {host} ({error})")))?;
    let lines = String::from_utf8_lossy(&answer);
    // Each address comes once for each type of socket.
    let mut ips: Vec<IpAddr> = lines.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    ips.dedup();
    Ok(ips)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_source_of_hosts_that_is_not_built_in_needs_a_library() {
        for (text, wanted) in [
            ("passwd: sss\nhosts:  files [NOTFOUND=return] dns # mdns4", false),
            ("#hosts: resolve", false),
            ("hosts:\tfiles resolve [!UNAVAIL=return] dns", true),
            ("hosts: files dns myhostname", true),
        ] {
            assert_eq!(needs_library(text), wanted, "{text}");
        }
    }

    #[tokio::test]
    async fn getent_gives_each_address_once_and_takes_no_name_for_an_option() {
        let ips = ask_getent("localhost").await.unwrap();
        assert_eq!(ips.iter().filter(|ip| **ip == IpAddr::from([127, 0, 0, 1])).count(), 1, "{ips:?}");
        assert!(ask_getent("--help").await.is_err());
    }
}
