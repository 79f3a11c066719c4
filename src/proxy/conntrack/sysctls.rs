//! Sets the size and the timeouts of the kernel's conntrack table.

use std::fs;

use keelet_config::proxy::Conntrack;
use keelet_host::kernel::sysctl;
use keelet_host::{IoContext, machine};
use tracing::warn;

const HASH_SIZE: &str = "/sys/module/nf_conntrack/parameters/hashsize";

/// Call this once rules are in place, because they load the conntrack module. Services work without these settings, so
/// an error is only logged.
pub fn apply(config: &Conntrack, cpus: i64) {
    for (name, value) in settings(config, cpus) {
        let outcome = sysctl::ensure(&format!("net/netfilter/nf_conntrack_{name}"), value).and_then(|()| {
            let is_too_small = name == "max" && machine::read_number(HASH_SIZE)? < value / 4;
            if is_too_small { fs::write(HASH_SIZE, (value / 4).to_string()).on("write", HASH_SIZE) } else { Ok(()) }
        });
        if let Err(error) = outcome {
            warn!(%error, "cannot apply a conntrack setting of the proxier");
        }
    }
}

/// Whether conntrack accepts TCP packets that are outside the window, instead of marking them invalid.
pub fn is_liberal() -> bool {
    sysctl::get("net/netfilter/nf_conntrack_tcp_be_liberal").is_ok_and(|value| value != 0)
}

/// The sysctls to set, by what follows `nf_conntrack_` in their names. A configured zero leaves a sysctl unchanged.
fn settings(config: &Conntrack, cpus: i64) -> impl Iterator<Item = (&'static str, i64)> {
    let scaled = i64::from(config.max_per_core) * cpus;
    let timeouts = [
        ("tcp_timeout_established", config.tcp_established_timeout),
        ("tcp_timeout_close_wait", config.tcp_close_wait_timeout),
        ("udp_timeout", config.udp_timeout),
        ("udp_timeout_stream", config.udp_stream_timeout),
    ];
    [
        ("max", if scaled > 0 { scaled.max(config.min.into()) } else { 0 }),
        ("tcp_be_liberal", config.tcp_be_liberal.into()),
    ]
    .into_iter()
    .chain(timeouts.map(|(name, timeout)| (name, timeout.0.as_secs().cast_signed())))
    .filter(|(_, value)| *value > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_grows_with_the_cores_unless_it_is_left_alone() {
        let max =
            |config: &Conntrack, cpus| settings(config, cpus).find(|(name, _)| *name == "max").map(|(_, max)| max);
        assert_eq!([2, 64].map(|cpus| max(&Conntrack::default(), cpus)), [Some(131_072), Some(2_097_152)]);
        assert_eq!(max(&Conntrack { max_per_core: 0, ..Conntrack::default() }, 64), None);
    }
}
