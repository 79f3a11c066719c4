//! A roll-out over 5,000 Nodes, which are objects alone. Each says from the start what it will make of the ConfigMap.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::*;

const COUNT: usize = 5000;
/// It is in the third wave of 500, after the canary.
const FAILING: &str = "n1200";

static OPEN: AtomicUsize = AtomicUsize::new(0);
static MOST_OPEN: AtomicUsize = AtomicUsize::new(0);

/// Relays connections to the API server, and counts those that are open. The plugin speaks HTTP/1.1, so each request that
/// is under way has one of its own.
fn start_counting_relay() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            MOST_OPEN.fetch_max(OPEN.fetch_add(1, SeqCst) + 1, SeqCst);
            thread::spawn(move || {
                let server = TcpStream::connect("127.0.0.1:6443").unwrap();
                [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                thread::scope(|scope| {
                    scope.spawn(|| io::copy(&mut &server, &mut &client));
                    io::copy(&mut &client, &mut &server).ok();
                    OPEN.fetch_sub(1, SeqCst);
                    server.shutdown(Shutdown::Both).ok();
                });
            });
        }
    });
    port
}

fn config_condition(is_ok: bool) -> Value {
    let (status, reason) = if is_ok { ("True", "LastKnownGood") } else { ("False", "RolledBack") };
    json!({"type": "KubeletConfigOk", "status": status, "reason": reason, "message": "as planned"})
}

fn labelled() -> usize {
    items(&api::get("/api/v1/nodes?labelSelector=keelet.io/config")["items"]).len()
}

#[test]
fn five_thousand_nodes_take_a_bounded_number_of_requests_and_a_halted_roll_out_resumes() {
    beside_the_last_tests(|| {
        sh("scripts/cluster network credentials api_server");
        create_config("next", "");
        let next = json!({"name": "next"});
        let annotation = json!({"assigned": next, "active": next, "lastKnownGood": next}).to_string();
        let create = |number: usize| {
            let name = format!("n{number:04}");
            let conditions = json!([{"type": "Ready", "status": "True"}, config_condition(name != FAILING)]);
            let status = json!({"conditions": conditions, "nodeInfo": {"kubeletVersion": "v1.34.3+keelet.0"}});
            let metadata = json!({"name": name, "labels": {"pool": "big"}, "annotations": {"keelet.io/config-status": annotation}});
            api::create("/api/v1/nodes", &json!({"metadata": metadata, "status": status}));
        };
        thread::scope(|scope| {
            for first in 0..4 {
                scope.spawn(move || (first..COUNT).step_by(4).for_each(create));
            }
        });
        let server = format!("--server=https://127.0.0.1:{}", start_counting_relay());
        sh(&format!("{}; kubectl config set-cluster kubernetes {server}", *AS_OPERATOR));

        let halted = failing_plugin("config rollout next -l pool=big");
        assert_says(&halted, &["n1200 has failed: RolledBack: as planned", "1 failed, 1500 passed, 3499 untouched"]);
        assert_eq!(labelled(), 1501);
        api::patch(
            &format!("{}/status", api::node_path(FAILING)),
            &json!({"status": {"conditions": [config_condition(true)]}}),
        );
        let resumed = plugin("config rollout next -l pool=big");
        assert!(resumed.starts_with("Wave, with 1501 of 5000 passed: n1501,"), "{resumed}");
        assert_eq!(labelled(), COUNT);
        // The client's pool may keep a spare connection for each of its 16 requests.
        assert!((2..=2 * 16 + 1).contains(&MOST_OPEN.load(SeqCst)), "{MOST_OPEN:?}");
    });
}
