//! How soon rules are written while many Services stand by.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{LazyLock, Mutex};
use std::thread::sleep;
use std::time::Duration;

use crate::contender::Contender;
use crate::harness::*;
use crate::report::{Figures, median, milliseconds, milliseconds_until};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/fillers/endpointslices";
const VISITED: usize = 20;
/// Every so many Services, one has a real endpoint. The others have two that do not exist.
const REAL_EVERY: usize = 50;

/// Adds Services that stand by until there are `count`. Returns the addresses of those that answer.
pub fn fill_up_to(count: usize) -> Vec<SocketAddr> {
    static ADDRESSES: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());
    let mut addresses = ADDRESSES.lock().unwrap();
    assert!(addresses.len() <= count, "an earlier scenario has left more Services; run this one by itself");
    if addresses.is_empty() {
        api::create("/api/v1/namespaces", &json!({"metadata": {"name": "fillers"}}));
    }
    for number in addresses.len()..count {
        let name = format!("s{number}");
        let unreal = [128, 192].map(|block| format!("10.244.{}.{}", block + number / 250, number % 250 + 1));
        let slice = match number % REAL_EVERY {
            0 => slice(&name, &[NODE_IP.into()], SERVERS[0]),
            _ => slice(&name, &unreal, 8080),
        };
        api::create(SLICES, &slice);
        let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
        let ip = api::create("/api/v1/namespaces/fillers/services", &service)["spec"]["clusterIP"].take();
        addresses.push(SocketAddr::new(text(&ip).parse().unwrap(), 80));
    }
    addresses.iter().copied().step_by(REAL_EVERY).collect()
}

/// The ports of two servers, each of which answers with its index.
static SERVERS: LazyLock<[u16; 2]> = LazyLock::new(|| {
    [0, 1].map(|index| {
        let listener = TcpListener::bind((NODE_IP, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|mut client| drop(client.write(&[index]))));
        port
    })
});

pub fn slice(service: &str, ips: &[String], port: u16) -> Value {
    json!({
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": port}],
        "endpoints": ips.iter().map(|ip| json!({"addresses": [ip]})).collect::<Value>(),
    })
}

fn await_answer(address: &SocketAddr, server: u8) {
    let ask = || {
        let mut link = TcpStream::connect_timeout(address, Duration::from_millis(10))?;
        let mut answer = [0];
        link.set_read_timeout(Some(Duration::from_millis(200)))?;
        link.read_exact(&mut answer).map(|()| answer)
    };
    milliseconds_until(|| ask().is_ok_and(|answer| answer == [server]));
}

pub fn measure(_: &Space, contender: &Contender) -> Figures {
    contender.stop();
    let count = std::env::var("KEELET_SERVICES").map_or(1000, |count| count.parse().unwrap());
    let real = fill_up_to(count);
    sh("nft flush ruleset; sleep 10");
    let cold = milliseconds(|| {
        contender.launch();
        real.iter().step_by(real.len().div_ceil(VISITED)).for_each(|address| await_answer(address, 0));
    });
    sleep(Duration::from_secs(10));
    let change = |server: u8| {
        // Clear of kube-proxy's limit of one write a second.
        sleep(Duration::from_millis(1500));
        milliseconds(|| {
            let changed = slice("s0", &[NODE_IP.into()], SERVERS[usize::from(server)]);
            assert_eq!(api::call("PUT", &format!("{SLICES}/s0"), &changed).0, 200);
            await_answer(&real[0], server);
        })
    };
    let changes = [1, 0].repeat(8).into_iter().map(change).collect();
    vec![
        (format!("Cold sync, {count} Services (ms)"), cold),
        (format!("Endpoint change, {count} Services, median (ms)"), median(changes)),
        (format!("Memory, {count} Services (MiB)"), contender.resident_mebibytes()),
    ]
}
