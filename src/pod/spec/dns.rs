//! Generates a pod's DNS configuration from its DNS policy and the node's `resolv.conf`.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use keelet_config::KubeletConfig;
use keelet_host::{IoContext, blocking};
use keelet_model::{DnsPolicy, Pod};

use crate::runtime::cri::DnsConfig;

/// This and the following limits are the most that the C library reads.
const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_LINE: usize = 2048;
const MAX_DOMAIN: usize = 253;

/// Reads the node's `resolv.conf`. Returns `None` if the setting `resolvConf` is empty.
pub async fn of_host(path: &Path) -> io::Result<Option<DnsConfig>> {
    if path.as_os_str().is_empty() {
        return Ok(None);
    }
    let path = path.to_owned();
    let bytes = blocking(move || std::fs::read(&path).on("read", &path)).await?;
    Ok(Some(parse(&String::from_utf8_lossy(&bytes))))
}

fn parse(text: &str) -> DnsConfig {
    let mut dns = DnsConfig::default();
    for line in text.trim_start_matches('\u{feff}').lines() {
        let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
        match words.next() {
            Some("nameserver") => dns.servers.extend(words.next().map(Into::into)),
            Some("search") => {
                dns.searches = words.filter(|word| *word != ".").map(|word| word.trim_end_matches('.').into()).collect()
            }
            Some("options") => words.for_each(|option| set_option(&mut dns, option.into())),
            _ => {}
        }
    }
    dns
}

/// Adds an option, in place of any earlier one with the same name.
fn set_option(dns: &mut DnsConfig, option: String) {
    dns.options.retain(|old| old.split(':').next() != option.split(':').next());
    dns.options.push(option);
}

/// Returns the pod's configuration, and the reason and message of a warning for each part that cannot be honoured.
pub fn of_pod(
    pod: &Pod,
    config: &KubeletConfig,
    host: Option<DnsConfig>,
    node_ips: &[IpAddr],
) -> (DnsConfig, Vec<(&'static str, String)>) {
    let mut warnings = Vec::new();
    let wants_cluster = match pod.spec.dns_policy {
        DnsPolicy::ClusterFirst => !pod.spec.host_network,
        policy => policy == DnsPolicy::ClusterFirstWithHostNet,
    };
    let mut dns = if pod.spec.dns_policy == DnsPolicy::None {
        DnsConfig::default()
    } else if wants_cluster && !config.cluster_dns.is_empty() {
        let domain = &config.cluster_domain;
        let cluster_searches =
            [format!("{}.svc.{domain}", pod.meta.namespace), format!("svc.{domain}"), domain.clone()];
        DnsConfig {
            servers: config.cluster_dns.iter().map(ToString::to_string).collect(),
            searches: cluster_searches
                .into_iter()
                .filter(|_| !domain.is_empty())
                .chain(host.unwrap_or_default().searches)
                .collect(),
            options: vec!["ndots:5".into()],
        }
    } else {
        if wants_cluster {
            warnings.push((
                "MissingClusterDNS",
                "clusterDNS is not configured, so the policy \"ClusterFirst\" falls back to \"Default\"".into(),
            ));
        }
        let loopback = |ip: &IpAddr| if ip.is_ipv6() { "::1" } else { "127.0.0.1" }.to_owned();
        host.unwrap_or_else(|| DnsConfig {
            servers: node_ips.iter().map(loopback).collect(),
            searches: vec![".".into()],
            options: Vec::new(),
        })
    };

    let added = &pod.spec.dns_config;
    for (list, more) in [(&mut dns.servers, &added.nameservers), (&mut dns.searches, &added.searches)] {
        let mut seen = BTreeSet::new();
        list.extend(more.iter().cloned());
        list.retain(|item| seen.insert(item.clone()));
    }
    for option in &added.options {
        set_option(
            &mut dns,
            if option.value.is_empty() { option.name.clone() } else { format!("{}:{}", option.name, option.value) },
        );
    }
    warnings.extend(truncate_to_limits(&mut dns).into_iter().map(|message| ("DNSConfigForming", message)));
    (dns, warnings)
}

/// Drops the servers and search domains that exceed the limits. Returns a message for each list that it shortened.
fn truncate_to_limits(dns: &mut DnsConfig) -> Vec<String> {
    let servers = dns.servers.len();
    let searches = dns.searches.len();
    dns.servers.truncate(MAX_SERVERS);
    dns.searches.truncate(MAX_SEARCHES);
    dns.searches.retain(|domain| domain.len() <= MAX_DOMAIN);
    while dns.searches.join(" ").len() > MAX_SEARCH_LINE {
        dns.searches.pop();
    }
    let truncated = [("Nameserver", servers, &dns.servers), ("Search line", searches, &dns.searches)];
    let truncated = truncated.into_iter().filter(|(_, before, kept)| kept.len() < *before);
    truncated
        .map(|(what, _, kept)| format!("{what} limits were exceeded, so only these apply: {}", kept.join(" ")))
        .collect()
}

#[cfg(test)]
mod tests {
    use keelet_config::Config;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HOST: &str = "# note\r\nnameserver 10.0.0.1 # ours\r\nsearch old\r\nsearch corp.example. .\r\noptions ndots:1 rotate\r\noptions ndots:2\r\n";

    fn resolved(spec: &str, flags: &str) -> (String, Vec<&'static str>) {
        let (dns, warnings) = of_pod(&Pod::sample(spec), &Config::sample(flags).kubelet, Some(parse(HOST)), &[]);
        (
            [dns.servers, dns.searches, dns.options].map(|list| list.join(" ")).join(" | "),
            warnings.iter().map(|(reason, _)| *reason).collect(),
        )
    }

    #[test]
    fn each_policy_has_its_settings() {
        let cluster = "--cluster-dns=10.96.0.10 --cluster-domain=c";
        let of_host = "10.0.0.1 | corp.example | rotate ndots:2";
        let of_cluster = "10.96.0.10 | ns.svc.c svc.c c corp.example | ndots:5";
        assert_eq!(resolved("hostNetwork: false", cluster), (of_cluster.into(), vec![]));
        assert_eq!(resolved("hostNetwork: true", cluster), (of_host.into(), vec![]));
        assert_eq!(resolved("{hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet}", cluster).0, of_cluster);
        assert_eq!(resolved("dnsPolicy: ClusterFirst", ""), (of_host.into(), vec!["MissingClusterDNS"]));
        let cluster_searches = "{dnsPolicy: None, dnsConfig: {nameservers: [a, b, a, c, d], options: [{name: edns0}, {name: ndots, value: '3'}]}}";
        assert_eq!(resolved(cluster_searches, cluster), ("a b c |  | edns0 ndots:3".into(), vec!["DNSConfigForming"]));
    }

    /// Yields lines of `resolv.conf` that are valid, too long, garbled or arbitrary.
    fn line() -> impl Strategy<Value = String> {
        // Each pattern is compiled here, once, instead of for every line.
        let matching = |pattern| prop::string::string_regex(pattern).unwrap();
        let search = |length, count| format!("search{}", format!(" {}", "a".repeat(length)).repeat(count));
        prop_oneof![
            matching("nameserver [0-9.:]{0,12}( [#;].{0,8})?"),
            matching("search( [a-z.]{1,3}){0,40}"),
            (240..260usize, 1..12usize).prop_map(move |(length, count)| search(length, count)),
            matching("options( (ndots|rotate|timeout)(:[0-9]{0,2})?){0,5}"),
            matching("(nameserver|search|options)?.{0,30}"),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_resolv_conf_yields_single_words_within_the_limits(lines in prop::collection::vec(line(), 0..10)) {
            let mut dns = parse(&lines.join("\n"));
            prop_assert_eq!(&parse(&lines.join("\r\n")), &dns);
            for word in dns.servers.iter().chain(&dns.searches).chain(&dns.options) {
                prop_assert!(!word.contains(char::is_whitespace) && !word.contains(['#', ';']));
            }
            let option_names: BTreeSet<_> = dns.options.iter().map(|option| option.split(':').next()).collect();
            prop_assert_eq!(option_names.len(), dns.options.len());

            let parsed = dns.clone();
            let warnings = truncate_to_limits(&mut dns);
            prop_assert_eq!(warnings.is_empty(), dns == parsed);
            prop_assert!(dns.servers.len() <= MAX_SERVERS && dns.searches.len() <= MAX_SEARCHES);
            prop_assert!(dns.searches.iter().all(|domain| domain.len() <= MAX_DOMAIN));
            prop_assert!(dns.searches.join(" ").len() <= MAX_SEARCH_LINE);
        }
    }
}
