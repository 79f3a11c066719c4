//! Services, judged by the packets that arrive. IPVS and SCTP need the guest's kernel.

mod handover;
mod ipvs;
mod operation;
mod rig;
mod routing;

use rig::Rig;

/// Each scenario is the same in every mode. The guest is slow to set up, so there they share one test.
macro_rules! in_every_mode {
    ($($topic:ident::$scenario:ident,)*) => {
        mod iptables {
            $(#[test] fn $scenario() { super::$topic::$scenario(&super::Rig::on_host("iptables")) })*
        }

        mod nftables {
            $(#[test] fn $scenario() { super::$topic::$scenario(&super::Rig::on_host("nftables")) })*
        }

        #[test]
        fn ipvs_passes_every_scenario() {
            let rig = Rig::in_guest("ipvs");
            $(
                eprintln!("{}", stringify!($scenario));
                $topic::$scenario(&rig);
                rig.clear();
            )*
        }
    };
}

in_every_mode! {
    routing::cluster_ips_follow_their_endpoints,
    routing::external_addresses_follow_the_policy,
    routing::source_ranges_guard_the_balancer_alone,
    routing::source_ranges_of_one_family_close_the_other,
    routing::a_shared_address_goes_to_the_service_with_endpoints,
    routing::udp_flows_leave_an_endpoint_that_has_gone,
    handover::damage_is_repaired,
    handover::restarts_and_handovers_cost_no_connection,
}
