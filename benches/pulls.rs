//! How soon pods start whose images come from a distant registry.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{sleep, spawn};
use std::time::Duration;

use crate::contender::Contender;
use crate::harness::*;
use crate::pods::start_with;
use crate::report::Figures;

const REQUEST_DELAY: Duration = Duration::from_millis(50);
const BYTES_PER_SECOND: f64 = 4e6;

static REQUESTS: AtomicU32 = AtomicU32::new(0);

/// The port of a relay that makes the cluster's registry slow.
static DISTANT_REGISTRY: LazyLock<u16> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    spawn(move || {
        for client in listener.incoming().flatten() {
            let registry = TcpStream::connect("127.0.0.1:5000").unwrap();
            relay(&client, &registry, |_| (REQUESTS.fetch_add(1, SeqCst), REQUEST_DELAY).1);
            relay(&registry, &client, |length| Duration::from_secs_f64(length as f64 / BYTES_PER_SECOND));
        }
    });
    port
});

/// Copies in a thread of its own. A pull's requests have no body, so each is one read.
fn relay(from: &TcpStream, to: &TcpStream, delay: fn(usize) -> Duration) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
    spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            sleep(delay(length));
            to.write_all(&buffer[..length])?;
        }
        to.shutdown(Shutdown::Both)
    });
}

/// A new image with this much random data beside the shell.
fn absent_image(kilobytes: u32) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let name = format!("distant-{}:1", COUNT.fetch_add(1, SeqCst));
    sh(&format!(
        "head -c {kilobytes}kB /dev/urandom >/run/ballast; scripts/image localhost:5000/{name} {{}} /run/ballast=ballast"
    ));
    format!("localhost:{}/{name}", *DISTANT_REGISTRY)
}

pub fn measure(ns: &Space, _: &Contender) -> Figures {
    let with = |image: String| json!({"image": image});
    ns.run("warm", "");
    let [large, small] = [40_000, 100].map(absent_image);
    ns.pod("large", &with(large.clone()).to_string());
    ns.event("Pulling", &large);
    let behind_large = start_with(ns, 0..1, with(small));
    ns.ready("large");

    let four: Value = (0..4).map(|number| json!({"name": format!("c{number}"), "image": absent_image(8000)})).collect();
    let with_four = start_with(ns, 1..2, json!({"spec": {"containers": four}}));
    let shared = absent_image(20_000);
    let before = REQUESTS.load(SeqCst);
    start_with(ns, 2..12, with(shared));
    vec![
        ("A small image behind a large one (ms)".into(), behind_large),
        ("A pod with four absent images (ms)".into(), with_four),
        ("Registry requests for ten pods of one image".into(), (REQUESTS.load(SeqCst) - before).into()),
    ]
}
