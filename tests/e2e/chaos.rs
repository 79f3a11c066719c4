//! Pods with volumes and Services come and go, while keelet and the runtime are killed and the API server is cut off.
//!
//! `KEELET_CHAOS=ROUNDS[,SEED]` makes the run long. A round has ten pods and two kills of keelet.

use std::thread::sleep;
use std::time::Duration;

use crate::harness::agent::Signal;
use crate::harness::*;

const PODS_PER_ROUND: usize = 10;
const DRIVER: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/example~share/share";

struct Chaos {
    ns: Space,
    random: fastrand::Rng,
    pods: usize,
    turn: u32,
    /// Kills of keelet, kills of the runtime, and outages.
    faults: [u32; 3],
}

impl Chaos {
    fn share(&self) -> String {
        format!("/var/lib/shares/{}", self.ns.name)
    }

    /// Each run leaves a line in a file of the pod's name.
    fn create(&mut self, runs_once: bool) -> String {
        self.pods += 1;
        let name = format!("p{}", self.pods);
        let flex = json!({"name": "v", "flexVolume": {"driver": "example/share", "options": {"share": self.ns.name}}});
        let pod = json!({
            "run": format!("cat /s/key >>/v/{name}; {}", if runs_once { "" } else { WEB }),
            "volumeMounts": [{"name": "v", "mountPath": "/v"}, {"name": "s", "mountPath": "/s"}],
            "metadata": {"labels": {"pod": name}},
            "spec": {
                "nodeName": NODE,
                "restartPolicy": if runs_once { "Never" } else { "Always" },
                "volumes": [flex, {"name": "s", "secret": {"secretName": "s"}}],
            },
        });
        self.ns.pod(&name, &pod.to_string());
        name
    }

    fn pause(&mut self) {
        sleep(Duration::from_millis(self.random.u64(100..1200)));
    }

    fn kill_keelet(&mut self) {
        self.pause();
        agent::stop(Signal::KILL);
        agent::start("", "");
        self.faults[0] += 1;
    }

    /// The faults take turns, and come to a round's start and to its end alike.
    fn disturb(&mut self) {
        self.turn += 1;
        match self.turn % 3 {
            0 => {
                cri::crash();
                self.faults[1] += 1;
            }
            1 => {
                let _outage = cut_off(["drop", "reject with tcp reset"][self.random.usize(..2)]);
                self.pause();
                self.faults[2] += 1;
            }
            _ => {}
        }
    }

    fn round(&mut self, is_stormy: bool) {
        let server = self.create(false);
        let fleeting = self.create(false);
        let spec = format!("spec: {{selector: {{pod: {server}}}, ports: [{{port: 80, targetPort: 8080}}]}}");
        let address = self.ns.create("services", &server, &spec)["spec"]["clusterIP"].take();
        let once: Vec<_> = (2..PODS_PER_ROUND).map(|_| self.create(true)).collect();
        if is_stormy {
            self.kill_keelet();
        }
        api::delete(&self.ns.path("pods", &fleeting));
        if is_stormy {
            self.disturb();
            self.kill_keelet();
        }
        until("the Service", || fetch(text(&address)) == server);
        for name in &once {
            let pod = self.ns.ended(name);
            assert_eq!(pod["status"]["phase"], "Succeeded", "{}", pod["status"]);
        }
        for name in once.iter().chain([&server]) {
            assert_eq!(std::fs::read_to_string(format!("{}/{name}", self.share())).unwrap(), "ran\n", "{name}");
            api::delete(&self.ns.path("pods", name));
        }
        api::delete(&self.ns.path("services", &server));
        if is_stormy {
            self.disturb();
        }
        once.iter().chain([&server, &fleeting]).for_each(|name| self.ns.gone(name));
    }
}

/// All that the node has of pods and Services.
fn inventory() -> String {
    sh("ctr -n k8s.io containers ls -q; ls /var/lib/kubelet/pods /var/log/{pods,containers} /var/lib/kubelet/keelet/volumes
        find /sys/fs/cgroup -name 'pod*' | sort; grep /var/lib/kubelet/ /proc/self/mountinfo
        ls /var/lib/cni/networks/pods | grep '^[0-9]'; iptables-save | grep -E '^-A KUBE-(SERVICES|SVC|SEP)' | sort")
}

fn descriptors() -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", agent::pid())).unwrap().count()
}

fn footprint() -> String {
    format!("{} KiB, {} descriptors", sh(&format!("ps -o rss= -p {}", agent::pid())), descriptors())
}

#[test]
fn no_pod_fails_or_runs_twice_and_nothing_is_left() {
    in_namespaces_of_its_own(|| {
        let wish = std::env::var("KEELET_CHAOS").unwrap_or("4".into());
        let (rounds, seed) = wish.split_once(',').unwrap_or((&wish, "1"));
        let rounds = rounds.parse::<u32>().unwrap();
        let random = fastrand::Rng::with_seed(seed.parse().unwrap());
        let mut chaos = Chaos { ns: Space::alone(), random, pods: 0, turn: 0, faults: [0; 3] };
        sh(&format!("install -D examples/storage/flex-driver {DRIVER}; mkdir -p /var/lib/kubelet/keelet/volumes"));
        let _share = Afterwards(format!("rm -r {}", chaos.share()));
        chaos.ns.create("secrets", "s", "stringData: {key: \"ran\\n\"}");
        let steady = format!(
            "{{run: '{WEB}', metadata: {{labels: {{app: web}}}}, readinessProbe: {{httpGet: {{port: 8080}}, timeoutSeconds: 60}}}}"
        );
        let steady = chaos.ns.run("steady", &steady);
        let address = chaos.ns.expose();
        until("the steady Service", || fetch(&address) == "steady");
        let before = inventory();
        let descriptors_before = descriptors();

        // The calm rounds share one process, so they would show a leak.
        let mut report = log_file("chaos");
        for round in 0..rounds + rounds / 4 {
            chaos.round(round < rounds);
            assert_eq!(fetch(&address), "steady");
            let line = format!("{} pods, faults {:?}: {}\n", chaos.pods, chaos.faults, footprint());
            std::io::Write::write_all(&mut report, line.as_bytes()).unwrap();
        }
        assert_eq!(chaos.ns.get("pods", "steady")["status"], steady["status"]);
        let left = || Vec::from_iter(inventory().lines().filter(|line| !before.contains(line)).map(String::from));
        until("the clean-up", || {
            std::fs::write(log_path("left"), left().join("\n")).unwrap();
            inventory() == before
        });
        // A few connections may stay open. One descriptor lost for each pod of a calm round is more than that.
        until("the agent to close its descriptors", || descriptors() <= descriptors_before + 4);
    });
}
