//! The keeper against a model, killed at every step.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::{fs, io};

use keelet_config::flags::Flags;
use keelet_host::files;

use super::checkpoint::{Checkpoint, Reference};
use super::keeper::Keeper;
use super::source::Wanted;
use super::status::Problem;
use super::store::{Directory, Disk, Records, Store};

/// Each configuration is known by its `maxPods`. This one is the local one's.
const LOCAL: u32 = 110;
const HAPPENINGS: usize = 150;

fn config_map(max_pods: u32, more: &str) -> Wanted {
    let source = Reference { name: format!("c{max_pods}"), uid: format!("u{max_pods}"), resource_version: "1".into() };
    let kubelet =
        format!("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPods: {max_pods}\n{more}");
    Wanted::Found(Checkpoint { source, kubelet, proxy: None })
}

/// The files of a directory, by name.
type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
struct Film {
    /// What a kill would have left on the disk, at each step so far.
    frames: Vec<Files>,
    is_full: bool,
}

/// The real directory, filmed.
struct Filmed(Directory, PathBuf, Rc<RefCell<Film>>);

impl Disk for Filmed {
    fn put(&mut self, name: &str, content: Option<&[u8]>) -> io::Result<()> {
        let Self(directory, path, film) = self;
        let mut film = film.borrow_mut();
        if film.is_full {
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
        film.frames.push(files().into_iter().chain(half_a_draft).collect());
        directory.put(name, content)?;
        film.frames.push(files());
        Ok(())
    }
}

struct Machine {
    dir: tempfile::TempDir,
    boots: u32,
    film: Rc<RefCell<Film>>,
    flags: Flags,
}

impl Machine {
    fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), boots: 0, film: Rc::default(), flags: Flags::sample("") }
    }

    fn start(&self) -> Keeper {
        let path = self.dir.path();
        let disk = Filmed(Directory::open(path).unwrap(), path.into(), self.film.clone());
        Keeper::boot(self.flags.clone(), Store::new(Records::read(path), disk), &self.boots.to_string()).unwrap()
    }

    /// Assigns, and restarts as the controller would.
    fn change(&self, keeper: &mut Keeper, wanted: &Wanted) {
        keeper.assign(wanted).ok();
        self.settle(keeper);
    }

    fn settle(&self, keeper: &mut Keeper) {
        if keeper.successor().unwrap().is_some() {
            *keeper = self.start();
        }
    }

    fn proven(&self, max_pods: u32) -> Keeper {
        let mut keeper = self.start();
        self.change(&mut keeper, &config_map(max_pods, ""));
        keeper.pass_trial().unwrap();
        keeper
    }
}

/// The active configuration, and the fallback if it is on trial.
fn state(keeper: &Keeper) -> (u32, Option<u32>) {
    (keeper.active.config.kubelet.max_pods, keeper.active.fallback.as_ref().map(|config| config.kubelet.max_pods))
}

#[derive(Clone, Copy, Debug)]
enum Happening {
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
    good: u32,
}

impl Model {
    const FRESH: Self = Self { assigned: LOCAL, is_rolled_back: false, good: LOCAL };

    fn state(self) -> (u32, Option<u32>) {
        match self.is_rolled_back || self.assigned == self.good {
            true => (self.good, None),
            false => (self.assigned, Some(self.good)),
        }
    }

    fn after(self, happening: Happening) -> Self {
        let is_on_trial = self.state().1.is_some();
        match happening {
            Happening::Assign(new) if new != self.assigned => Self { assigned: new, is_rolled_back: false, ..self },
            Happening::AssignInvalid | Happening::AssignMissing if self.is_rolled_back => {
                Self { assigned: self.good, is_rolled_back: false, ..self }
            }
            Happening::Unassign => Self::FRESH,
            Happening::TrialPasses if is_on_trial => Self { good: self.assigned, ..self },
            Happening::TrialFails | Happening::Crash if is_on_trial => Self { is_rolled_back: true, ..self },
            _ => self,
        }
    }
}

fn live_through(machine: &mut Machine, keeper: &mut Keeper, happening: Happening) {
    match happening {
        Happening::Assign(max_pods) => machine.change(keeper, &config_map(max_pods, "")),
        Happening::AssignInvalid => machine.change(keeper, &config_map(99, "port: 1")),
        Happening::AssignMissing => {
            machine.change(keeper, &Wanted::Unusable(Reference::default(), Problem::refused("")))
        }
        Happening::Unassign => machine.change(keeper, &Wanted::Local),
        Happening::TrialPasses if keeper.is_on_trial() => drop(keeper.pass_trial()),
        Happening::TrialPasses => {}
        Happening::TrialFails => {
            keeper.fail_trial("pressure".into());
            machine.settle(keeper);
            keeper.note_announcement();
        }
        Happening::Restart | Happening::Crash | Happening::Reboot => {
            match happening {
                Happening::Restart => drop(keeper.suspend_trial()),
                Happening::Reboot => machine.boots += 1,
                _ => {}
            }
            *keeper = machine.start();
        }
    }
}

/// What a process boots on these files, after which it has to be able to take the next change.
fn recovery_from(files: &Files, boots: u32) -> (u32, Option<u32>) {
    let machine = Machine { boots, ..Machine::new() };
    files.iter().for_each(|(name, content)| fs::write(machine.dir.path().join(name), content).unwrap());
    let mut keeper = machine.start();
    assert!(
        keeper.records().damaged.is_empty()
            && keeper.active.problem.as_ref().is_none_or(|problem| problem.message.contains("rolled back"))
    );
    let booted = state(&keeper);
    keeper.assign(&config_map(50, "")).unwrap();
    assert_eq!(Records::read(machine.dir.path()).assigned.unwrap().checkpoint.source.name, "c50");
    booted
}

#[test]
fn killed_at_every_step_it_boots_a_valid_configuration() {
    use Happening::*;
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
    let mut machine = Machine::new();
    let mut keeper = machine.start();
    let mut model = Model::FRESH;
    let mut kills = 0;
    for _ in 0..HAPPENINGS {
        let happening = random.choice(all).unwrap();
        let before = model;
        model = before.after(happening);
        live_through(&mut machine, &mut keeper, happening);
        assert_eq!(state(&keeper), model.state(), "{happening:?} from {before:?}");

        // The old state, the new one, or the proven configuration of either. An unproven one never runs without a trial.
        let allowed = [before.state(), model.state(), (before.good, None), (model.good, None)];
        for files in machine.film.take().frames {
            let is_power_cut = random.bool();
            let booted = recovery_from(&files, machine.boots + u32::from(is_power_cut));
            assert!(allowed.contains(&booted), "{booted:?} after a kill in {happening:?} from {before:?}");
            kills += 1;
        }
    }
    assert!(kills > HAPPENINGS, "{kills}");
}

#[test]
fn a_change_of_metadata_is_no_new_assignment() {
    let machine = Machine::new();
    let mut keeper = machine.proven(1);
    let Wanted::Found(mut relabelled) = config_map(1, "") else { unreachable!() };
    relabelled.source.resource_version = "2".into();
    keeper.assign(&Wanted::Found(relabelled.clone())).unwrap();
    assert!(keeper.successor().unwrap().is_none());
    assert_eq!([&keeper.active.checkpoint, &keeper.records().last_known_good], [&Some(relabelled); 2]);
}

#[test]
fn a_start_that_fails_on_last_known_good_too_is_not_held_against_the_trial() {
    let machine = Machine::new();
    let mut keeper = machine.proven(1);
    machine.change(&mut keeper, &config_map(2, ""));
    for _ in 0..3 {
        keeper.fail_start("swap is on".into());
        keeper = machine.start();
        assert_eq!(state(&keeper), (1, None));
    }
    machine.change(&mut keeper, &config_map(2, ""));
    assert_eq!(state(&keeper), (2, Some(1)));
}

#[test]
fn a_damaged_record_is_set_aside_and_the_other_serves() {
    for (file, content, wanted) in [
        ("assigned.json", "{\"format\": 1, \"rec", (1, None)),
        ("assigned.json", "{\"format\": 2}", (1, None)),
        ("last-known-good.json", "[]", (2, Some(LOCAL))),
    ] {
        let machine = Machine::new();
        machine.proven(1).assign(&config_map(2, "")).unwrap();
        fs::write(machine.dir.path().join(file), content).unwrap();
        let keeper = machine.start();
        assert_eq!(state(&keeper), wanted);
        assert!(keeper.active.warnings(keeper.records()).iter().any(|warning| warning.contains(file)));
        assert!(machine.dir.path().join(format!("{file}.damaged")).exists());
    }
}

#[test]
fn a_full_disk_allows_no_trial_and_stops_no_rollback() {
    let machine = Machine::new();
    machine.proven(1).assign(&config_map(2, "")).unwrap();
    machine.film.borrow_mut().is_full = true;
    assert_eq!(state(&machine.start()), (1, None));
    machine.film.borrow_mut().is_full = false;
    let mut keeper = machine.start();
    machine.film.borrow_mut().is_full = true;
    keeper.fail_trial("pressure".into());
    machine.settle(&mut keeper);
    assert_eq!(state(&keeper), (1, None));
}

#[test]
fn a_checkpoint_that_the_local_files_have_outgrown_gives_way_to_them() {
    let mut machine = Machine::new();
    let mut keeper = machine.start();
    machine.change(&mut keeper, &config_map(1, "imageGCHighThresholdPercent: 82"));
    keeper.pass_trial().unwrap();
    machine.flags = Flags::sample("--image-gc-low-threshold=84");
    let keeper = machine.start();
    assert_eq!(state(&keeper), (LOCAL, None));
    assert!(keeper.active.problem.unwrap().message.contains("imageGCLowThresholdPercent"));
}
