//! The ipsets that tell the mode's few fixed rules what each address is. The names and shapes are upstream's.

use std::collections::BTreeSet;
use std::io;

use keelet_host::network::ip_family::IpFamily;
use keelet_host::process::command::run_blocking;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Set {
    name: &'static str,
    shape: &'static str,
}

/// A member of a set, as `ipset save` prints it.
pub type Entry = (Set, String);

macro_rules! sets {
    ($($constant:ident $name:literal $shape:literal,)*) => {
        $(pub const $constant: Set = Set { name: $name, shape: $shape };)*
        const ALL: &[Set] = &[$($constant),*];
    };
}

sets! {
    CLUSTER_IP "CLUSTER-IP" "hash:ip,port",
    EXTERNAL_IP "EXTERNAL-IP" "hash:ip,port",
    EXTERNAL_IP_LOCAL "EXTERNAL-IP-LOCAL" "hash:ip,port",
    BALANCER "LOAD-BALANCER" "hash:ip,port",
    BALANCER_LOCAL "LOAD-BALANCER-LOCAL" "hash:ip,port",
    BALANCER_FIREWALL "LOAD-BALANCER-FW" "hash:ip,port",
    SOURCE_IP "LOAD-BALANCER-SOURCE-IP" "hash:ip,port,ip",
    SOURCE_RANGE "LOAD-BALANCER-SOURCE-CIDR" "hash:ip,port,net",
    NODE_PORT_TCP "NODE-PORT-TCP" "bitmap:port",
    NODE_PORT_UDP "NODE-PORT-UDP" "bitmap:port",
    NODE_PORT_SCTP "NODE-PORT-SCTP-HASH" "hash:ip,port",
    NODE_PORT_LOCAL_TCP "NODE-PORT-LOCAL-TCP" "bitmap:port",
    NODE_PORT_LOCAL_UDP "NODE-PORT-LOCAL-UDP" "bitmap:port",
    NODE_PORT_LOCAL_SCTP "NODE-PORT-LOCAL-SCTP-HASH" "hash:ip,port",
    HEALTH_PORT "HEALTH-CHECK-NODE-PORT" "bitmap:port",
    HAIRPIN "LOOP-BACK" "hash:ip,port,ip",
    BOUND "IPVS-IPS" "hash:ip",
}

impl Set {
    pub fn name(self, family: IpFamily) -> String {
        let mut name = format!("KUBE-{}{}", family.pick("", "6-"), self.name);
        name.truncate(31);
        name
    }

    pub fn holds_only_ports(self) -> bool {
        self.shape == "bitmap:port"
    }
}

pub fn create_missing(family: IpFamily) -> io::Result<()> {
    let present = present(family)?;
    let hashed = family.pick("family inet", "family inet6");
    let create = |set: &Set| {
        let options = if set.holds_only_ports() { "range 0-65535" } else { hashed };
        format!("create {} {} {options}\n", set.name(family), set.shape)
    };
    run(ALL.iter().filter(|set| !present.contains(set)).map(create)).map(drop).map_err(|error| {
        let modules =
            "ip_set_hash_ip, ip_set_hash_ipport, ip_set_hash_ipportip, ip_set_hash_ipportnet and ip_set_bitmap_port";
        io::Error::other(format!("{error}; check for the kernel modules {modules}"))
    })
}

pub fn entries(family: IpFamily) -> io::Result<BTreeSet<Entry>> {
    let named: Vec<_> = present(family)?.into_iter().map(|set| (set.name(family), set)).collect();
    let saved = run(named.iter().map(|(name, _)| format!("save {name}\n")))?;
    let entry = |line: &str| {
        let (name, member) = line.strip_prefix("add ")?.split_once(' ')?;
        named.iter().find(|(known, _)| known == name).map(|(_, set)| (*set, member.to_owned()))
    };
    Ok(saved.lines().filter_map(entry).collect())
}

pub fn change(family: IpFamily, is_addition: bool, entries: &[Entry]) -> io::Result<()> {
    let verb = if is_addition { "add" } else { "del" };
    run(entries.iter().map(|(set, member)| format!("{verb} {} {member}\n", set.name(family)))).map(drop)
}

/// No rule may refer to them any more. Where they cannot be listed, for want of the program or the module, there are none.
pub fn destroy(family: IpFamily) -> io::Result<()> {
    run(present(family).iter().flatten().map(|set| format!("destroy {}\n", set.name(family)))).map(drop)
}

fn present(family: IpFamily) -> io::Result<Vec<Set>> {
    let names = run_blocking("ipset", &["list", "-name"], "")?;
    Ok(ALL.iter().copied().filter(|set| names.lines().any(|name| name == set.name(family))).collect())
}

fn run(commands: impl Iterator<Item = String>) -> io::Result<String> {
    let script: String = commands.collect();
    if script.is_empty() { Ok(script) } else { run_blocking("ipset", &["restore", "-exist"], &script) }
}
