//! Checks [`ConfigState`] against a reference model, and its recovery from a kill at every write.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::{fs, io};

use keelet_config::flags::Flags;
use keelet_host::files;

use super::checkpoint::{Checkpoint, ConfigMapReference};
use super::source::DesiredConfig;
use super::state::ConfigState;
use super::status::ConfigError;
use super::store::{Directory, Disk, Records, Store};

/// Each configuration is known by its `maxPods`. This is the value of the local one.
const LOCAL: u32 = 110;
const EVENTS: usize = 150;

fn config_map(max_pods: u32, more: &str) -> DesiredConfig {
    let source =
        ConfigMapReference { name: format!("c{max_pods}"), uid: format!("u{max_pods}"), resource_version: "1".into() };
    let kubelet =
        format!("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPods: {max_pods}\n{more}");
    DesiredConfig::Found(Checkpoint { source, kubelet, proxy: None, emulated_version: None })
}

/// The files of a directory, by name.
type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
struct DiskLog {
    /// What a kill would have left on the disk, at each step so far.
    snapshots: Vec<Files>,
    is_full: bool,
}

/// The real directory, with a snapshot taken before and after each write.
struct LoggedDirectory(Directory, PathBuf, Rc<RefCell<DiskLog>>);

impl Disk for LoggedDirectory {
    fn put(&mut self, name: &str, content: Option<&[u8]>) -> io::Result<()> {
        let Self(directory, path, disk_log) = self;
        let mut disk_log = disk_log.borrow_mut();
        if disk_log.is_full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let files = || -> Files {
            files::names_in(path)
                .unwrap()
                .into_iter()
                .map(|name| (name.clone(), fs::read(path.join(name)).unwrap()))
                .collect()
        };
        let half_a_draft = content.map(|content| (format!("{name}.draft"), content[..content.len() / 2].to_vec()));
        disk_log.snapshots.push(files().into_iter().chain(half_a_draft).collect());
        directory.put(name, content)?;
        disk_log.snapshots.push(files());
        Ok(())
    }
}

struct TestNode {
    dir: tempfile::TempDir,
    boots: u32,
    disk_log: Rc<RefCell<DiskLog>>,
    flags: Flags,
}

impl TestNode {
    fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), boots: 0, disk_log: Rc::default(), flags: Flags::sample("") }
    }

    fn start(&self) -> ConfigState {
        let path = self.dir.path();
        let disk = LoggedDirectory(Directory::open(path).unwrap(), path.into(), self.disk_log.clone());
        ConfigState::boot(self.flags.clone(), Store::new(Records::read(path), disk), &self.boots.to_string()).unwrap()
    }

    /// Assigns, and restarts as the controller would.
    fn change(&self, state: &mut ConfigState, desired: &DesiredConfig) {
        state.assign(desired).ok();
        self.restart_if_due(state);
    }

    fn restart_if_due(&self, state: &mut ConfigState) {
        if state.next_config().unwrap().is_some() {
            *state = self.start();
        }
    }

    fn with_last_known_good(&self, max_pods: u32) -> ConfigState {
        let mut state = self.start();
        self.change(&mut state, &config_map(max_pods, ""));
        state.pass_trial().unwrap();
        state
    }
}

/// The active configuration, and the fallback if it is on trial.
fn configs_of(state: &ConfigState) -> (u32, Option<u32>) {
    (state.active.config.kubelet.max_pods, state.active.fallback.as_ref().map(|config| config.kubelet.max_pods))
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Assign(u32),
    AssignInvalid,
    AssignMissing,
    Unassign,
    TrialPasses,
    TrialFails,
    Restart,
    Crash,
    Reboot,
}

/// What the records should mean.
#[derive(Clone, Copy, Debug)]
struct Model {
    assigned: u32,
    is_rolled_back: bool,
    last_known_good: u32,
}

impl Model {
    const FRESH: Self = Self { assigned: LOCAL, is_rolled_back: false, last_known_good: LOCAL };

    fn state(self) -> (u32, Option<u32>) {
        match self.is_rolled_back || self.assigned == self.last_known_good {
            true => (self.last_known_good, None),
            false => (self.assigned, Some(self.last_known_good)),
        }
    }

    fn after(self, event: Event) -> Self {
        let is_on_trial = self.state().1.is_some();
        match event {
            Event::Assign(new) if new != self.assigned => Self { assigned: new, is_rolled_back: false, ..self },
            Event::AssignInvalid | Event::AssignMissing if self.is_rolled_back => {
                Self { assigned: self.last_known_good, is_rolled_back: false, ..self }
            }
            Event::Unassign => Self::FRESH,
            Event::TrialPasses if is_on_trial => Self { last_known_good: self.assigned, ..self },
            Event::TrialFails | Event::Crash if is_on_trial => Self { is_rolled_back: true, ..self },
            _ => self,
        }
    }
}

fn apply(node: &mut TestNode, state: &mut ConfigState, event: Event) {
    match event {
        Event::Assign(max_pods) => node.change(state, &config_map(max_pods, "")),
        Event::AssignInvalid => node.change(state, &config_map(99, "port: 1")),
        Event::AssignMissing => {
            node.change(state, &DesiredConfig::Unusable(ConfigMapReference::default(), ConfigError::refused("")))
        }
        Event::Unassign => node.change(state, &DesiredConfig::Local),
        Event::TrialPasses if state.is_on_trial() => drop(state.pass_trial()),
        Event::TrialPasses => {}
        Event::TrialFails => {
            state.fail_trial("pressure".into());
            node.restart_if_due(state);
            state.mark_rollback_announced();
        }
        Event::Restart | Event::Crash | Event::Reboot => {
            match event {
                Event::Restart => drop(state.suspend_trial()),
                Event::Reboot => node.boots += 1,
                _ => {}
            }
            *state = node.start();
        }
    }
}

/// What a process boots on these files, after which it has to be able to take the next change.
fn recovery_from(files: &Files, boots: u32) -> (u32, Option<u32>) {
    let node = TestNode { boots, ..TestNode::new() };
    files.iter().for_each(|(name, content)| fs::write(node.dir.path().join(name), content).unwrap());
    let mut state = node.start();
    assert!(
        state.records().damaged.is_empty()
            && state.active.error.as_ref().is_none_or(|error| error.message.contains("rolled back"))
    );
    let booted = configs_of(&state);
    state.assign(&config_map(50, "")).unwrap();
    assert_eq!(Records::read(node.dir.path()).assigned.unwrap().checkpoint.source.name, "c50");
    booted
}

#[test]
fn killed_at_every_step_it_boots_a_valid_configuration() {
    use Event::*;
    let all = [
        Assign(1),
        Assign(2),
        Assign(3),
        AssignInvalid,
        AssignMissing,
        Unassign,
        TrialPasses,
        TrialFails,
        Restart,
        Crash,
        Reboot,
    ];
    let mut random = fastrand::Rng::with_seed(5);
    let mut node = TestNode::new();
    let mut state = node.start();
    let mut model = Model::FRESH;
    let mut kills = 0;
    for _ in 0..EVENTS {
        let event = random.choice(all).unwrap();
        let before = model;
        model = before.after(event);
        apply(&mut node, &mut state, event);
        assert_eq!(configs_of(&state), model.state(), "{event:?} from {before:?}");

        // The old state, the new one, or the last-known-good of either. No other runs without a trial.
        let allowed = [before.state(), model.state(), (before.last_known_good, None), (model.last_known_good, None)];
        for files in node.disk_log.take().snapshots {
            let is_power_cut = random.bool();
            let booted = recovery_from(&files, node.boots + u32::from(is_power_cut));
            assert!(allowed.contains(&booted), "{booted:?} after a kill in {event:?} from {before:?}");
            kills += 1;
        }
    }
    assert!(kills > EVENTS, "{kills}");
}

#[test]
fn a_change_of_metadata_is_no_new_assignment() {
    let node = TestNode::new();
    let mut state = node.with_last_known_good(1);
    let DesiredConfig::Found(mut relabelled) = config_map(1, "") else { unreachable!() };
    relabelled.source.resource_version = "2".into();
    state.assign(&DesiredConfig::Found(relabelled.clone())).unwrap();
    assert!(state.next_config().unwrap().is_none());
    assert_eq!([&state.active.checkpoint, &state.records().last_known_good], [&Some(relabelled); 2]);
}

#[test]
fn a_start_that_fails_on_last_known_good_too_is_not_held_against_the_trial() {
    let node = TestNode::new();
    let mut state = node.with_last_known_good(1);
    node.change(&mut state, &config_map(2, ""));
    for _ in 0..3 {
        state.fail_start("swap is on".into());
        state = node.start();
        assert_eq!(configs_of(&state), (1, None));
    }
    node.change(&mut state, &config_map(2, ""));
    assert_eq!(configs_of(&state), (2, Some(1)));
}

#[test]
fn a_damaged_record_is_set_aside_and_the_other_serves() {
    for (file, content, expected) in [
        ("assigned.json", "{\"format\": 1, \"rec", (1, None)),
        ("assigned.json", "{\"format\": 2}", (1, None)),
        ("last-known-good.json", "[]", (2, Some(LOCAL))),
    ] {
        let node = TestNode::new();
        node.with_last_known_good(1).assign(&config_map(2, "")).unwrap();
        fs::write(node.dir.path().join(file), content).unwrap();
        let state = node.start();
        assert_eq!(configs_of(&state), expected);
        assert!(state.active.warnings(state.records()).iter().any(|warning| warning.contains(file)));
        assert!(node.dir.path().join(format!("{file}.damaged")).exists());
    }
}

#[test]
fn a_full_disk_allows_no_trial_and_stops_no_rollback() {
    let node = TestNode::new();
    node.with_last_known_good(1).assign(&config_map(2, "")).unwrap();
    node.disk_log.borrow_mut().is_full = true;
    assert_eq!(configs_of(&node.start()), (1, None));
    node.disk_log.borrow_mut().is_full = false;
    let mut state = node.start();
    node.disk_log.borrow_mut().is_full = true;
    state.fail_trial("pressure".into());
    node.restart_if_due(&mut state);
    assert_eq!(configs_of(&state), (1, None));
}

#[test]
fn a_checkpoint_that_the_local_files_have_outgrown_gives_way_to_them() {
    let mut node = TestNode::new();
    let mut state = node.start();
    node.change(&mut state, &config_map(1, "imageGCHighThresholdPercent: 82"));
    state.pass_trial().unwrap();
    node.flags = Flags::sample("--image-gc-low-threshold=84");
    let state = node.start();
    assert_eq!(configs_of(&state), (LOCAL, None));
    assert!(state.active.error.unwrap().message.contains("imageGCLowThresholdPercent"));
}
