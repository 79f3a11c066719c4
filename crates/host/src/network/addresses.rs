//! Lists the machine's own IP addresses.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use crate::files::read_text;
use crate::if_present;

/// The addresses by which others could reach this machine, each with its interface.
pub fn reachable() -> io::Result<Vec<(String, IpAddr)>> {
    let interfaces = if_addrs::get_if_addrs()?.into_iter().filter(|one| !one.is_loopback() && !one.is_link_local());
    Ok(interfaces.map(|one| (one.name.clone(), one.ip())).collect())
}

/// All addresses that are neither link-local nor on `interface`, sorted.
pub fn except_on(interface: &str) -> io::Result<Vec<IpAddr>> {
    let others = if_addrs::get_if_addrs()?.into_iter().filter(|one| one.name != interface && !one.is_link_local());
    Ok(BTreeSet::from_iter(others.map(|one| one.ip())).into_iter().collect())
}

/// The first address on the interface of the family's default route with the lowest metric.
pub fn of_default_route(ipv6: bool) -> io::Result<Option<IpAddr>> {
    let table =
        if_present(read_text(if ipv6 { "/proc/net/ipv6_route" } else { "/proc/net/route" }))?.unwrap_or_default();
    let addresses = reachable()?;
    let on = |interface: &str| addresses.iter().find(|(name, ip)| name == interface && ip.is_ipv6() == ipv6);
    // Nodes that announce themselves over BGP keep their address on loopback, and only link-local ones elsewhere.
    let mut interfaces = default_interfaces(&table, ipv6);
    if !interfaces.is_empty() {
        interfaces.push("lo");
    }
    Ok(interfaces.into_iter().find_map(on).map(|(_, ip)| *ip))
}

/// The interfaces of the default routes, lowest metric first.
fn default_interfaces(table: &str, ipv6: bool) -> Vec<&str> {
    let mut routes: Vec<(u32, &str)> = table
        .lines()
        .filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "00", _, _, _, metric, _, _, _, interface] if ipv6 && interface != "lo" => {
                Some((u32::from_str_radix(metric, 16).ok()?, interface))
            }
            [interface, "00000000", _, _, _, _, metric, "00000000", ..] if !ipv6 => {
                Some((metric.parse().ok()?, interface))
            }
            _ => None,
        })
        .collect();
    routes.sort_by_key(|(metric, _)| *metric);
    routes.into_iter().map(|(_, interface)| interface).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn orders_default_routes_by_metric() {
        let table = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT\n\
            wlan0\t00000000\t0100A8C0\t0003\t0\t0\t600\t00000000\t0\t0\t0\n\
            tun0\t00000000\t0100080A\t0003\t0\t0\t0\t00000080\t0\t0\t0\n\
            eth0\t00000000\t0100630A\t0003\t0\t0\t100\t00000000\t0\t0\t0\n";
        assert_eq!(default_interfaces(table, false), ["eth0", "wlan0"]);
    }
}
