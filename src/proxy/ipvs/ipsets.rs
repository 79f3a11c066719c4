//! The ipsets that the mode's fixed rules match, and the `ipset` commands that maintain them. Their names and types are
//! kube-proxy's.

use std::collections::BTreeSet;
use std::io;

use keelet_host::network::ip_family::IpFamily;
use keelet_host::process::command::run_blocking;

/// One of the mode's ipsets, which exists once for each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IpSet {
    name: &'static str,
    set_type: &'static str,
}

/// A member of a set, as `ipset save` prints it.
pub type Entry = (IpSet, String);

macro_rules! ipsets {
    ($($constant:ident $name:literal $set_type:literal,)*) => {
        $(pub const $constant: IpSet = IpSet { name: $name, set_type: $set_type };)*
        const ALL: &[IpSet] = &[$($constant),*];
    };
}

ipsets! {
    CLUSTER_IP "CLUSTER-IP" "hash:ip,port",
    EXTERNAL_IP "EXTERNAL-IP" "hash:ip,port",
    EXTERNAL_IP_LOCAL "EXTERNAL-IP-LOCAL" "hash:ip,port",
    LOAD_BALANCER "LOAD-BALANCER" "hash:ip,port",
    LOAD_BALANCER_LOCAL "LOAD-BALANCER-LOCAL" "hash:ip,port",
    LOAD_BALANCER_FIREWALL "LOAD-BALANCER-FW" "hash:ip,port",
    SOURCE_IP "LOAD-BALANCER-SOURCE-IP" "hash:ip,port,ip",
    SOURCE_RANGE "LOAD-BALANCER-SOURCE-CIDR" "hash:ip,port,net",
    NODE_PORT_TCP "NODE-PORT-TCP" "bitmap:port",
    NODE_PORT_UDP "NODE-PORT-UDP" "bitmap:port",
    NODE_PORT_SCTP "NODE-PORT-SCTP-HASH" "hash:ip,port",
    NODE_PORT_LOCAL_TCP "NODE-PORT-LOCAL-TCP" "bitmap:port",
    NODE_PORT_LOCAL_UDP "NODE-PORT-LOCAL-UDP" "bitmap:port",
    NODE_PORT_LOCAL_SCTP "NODE-PORT-LOCAL-SCTP-HASH" "hash:ip,port",
    HEALTH_CHECK_NODE_PORT "HEALTH-CHECK-NODE-PORT" "bitmap:port",
    HAIRPIN "LOOP-BACK" "hash:ip,port,ip",
    IPVS_IPS "IPVS-IPS" "hash:ip",
}

impl IpSet {
    /// The full name, cut to the kernel's limit of 31 characters.
    pub fn name(self, family: IpFamily) -> String {
        let mut name = format!("KUBE-{}{}", family.pick("", "6-"), self.name);
        name.truncate(31);
        name
    }

    pub fn holds_only_ports(self) -> bool {
        self.set_type == "bitmap:port"
    }
}

pub fn create_missing(family: IpFamily) -> io::Result<()> {
    let present = present(family)?;
    let hashed = family.pick("family inet", "family inet6");
    let create = |set: &IpSet| {
        let options = if set.holds_only_ports() { "range 0-65535" } else { hashed };
        format!("create {} {} {options}\n", set.name(family), set.set_type)
    };
    run(ALL.iter().filter(|set| !present.contains(set)).map(create)).map(drop).map_err(|error| {
        let modules =
            "ip_set_hash_ip, ip_set_hash_ipport, ip_set_hash_ipportip, ip_set_hash_ipportnet and ip_set_bitmap_port";
        io::Error::other(format!("{error}; check for the kernel modules {modules}"))
    })
}

/// Reads the members of all sets that exist.
pub fn entries(family: IpFamily) -> io::Result<BTreeSet<Entry>> {
    let named: Vec<_> = present(family)?.into_iter().map(|set| (set.name(family), set)).collect();
    let saved = run(named.iter().map(|(name, _)| format!("save {name}\n")))?;
    let entry = |line: &str| {
        let (name, member) = line.strip_prefix("add ")?.split_once(' ')?;
        named.iter().find(|(known, _)| known == name).map(|(_, set)| (*set, member.to_owned()))
    };
    Ok(saved.lines().filter_map(entry).collect())
}

/// Adds the entries, or deletes them if `is_addition` is false.
pub fn change(family: IpFamily, is_addition: bool, entries: &[Entry]) -> io::Result<()> {
    let verb = if is_addition { "add" } else { "del" };
    run(entries.iter().map(|(set, member)| format!("{verb} {} {member}\n", set.name(family)))).map(drop)
}

/// Destroys the sets, to which no rule may still refer. If they cannot be listed, because the program or the module is
/// missing, there are none.
pub fn destroy(family: IpFamily) -> io::Result<()> {
    run(present(family).iter().flatten().map(|set| format!("destroy {}\n", set.name(family)))).map(drop)
}

fn present(family: IpFamily) -> io::Result<Vec<IpSet>> {
    let names = run_blocking("ipset", &["list", "-name"], "")?;
    Ok(ALL.iter().copied().filter(|set| names.lines().any(|name| name == set.name(family))).collect())
}

fn run(commands: impl Iterator<Item = String>) -> io::Result<String> {
    let script: String = commands.collect();
    if script.is_empty() { Ok(script) } else { run_blocking("ipset", &["restore", "-exist"], &script) }
}
