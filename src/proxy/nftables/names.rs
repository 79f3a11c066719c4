//! The names of the sets, maps and chains that the base rules and the ports' rules share. They are kube-proxy's.

pub const SERVICE_IPS: &str = "service-ips";
pub const SERVICE_NODE_PORTS: &str = "service-nodeports";
pub const FIREWALL_IPS: &str = "firewall-ips";
pub const NO_ENDPOINT_SERVICES: &str = "no-endpoint-services";
pub const NO_ENDPOINT_NODE_PORTS: &str = "no-endpoint-nodeports";
pub const CLUSTER_IPS: &str = "cluster-ips";
pub const NODE_PORT_IPS: &str = "nodeport-ips";
pub const HAIRPIN_CONNECTIONS: &str = "hairpin-connections";

pub const MARK_FOR_MASQUERADE: &str = "mark-for-masquerade";
pub const REJECT: &str = "reject-chain";
