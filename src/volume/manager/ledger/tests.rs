//! Random lives of one volume: pods come and go, steps fail before or after their effect, and keelet crashes.

use futures::FutureExt;
use keelet_model::{CsiDriver, Pod};

use super::*;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::flow_control::RateLimiter;

/// All that outlives a crash.
#[derive(Debug, Default, PartialEq)]
struct Node {
    record: Option<(Spec, BTreeSet<Seat>)>,
    is_claimed: bool,
    is_attached: bool,
    /// With the label that it is mounted with.
    staged: Option<Option<String>>,
    mounts: BTreeSet<Seat>,
    pod_dirs: BTreeSet<Seat>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Running,
    Leaving,
}

struct World {
    random: fastrand::Rng,
    now: Instant,
    spec: Spec,
    is_exclusive: bool,
    events: EventRecorder,
    node: Node,
    pods: BTreeMap<Seat, (Arc<Request>, Stage)>,
    pod_count: usize,
    ledger: Ledger,
    under_way: Option<Step>,
    /// Each kind of step that was cut short, and whether it had had its effect.
    crashes: BTreeSet<(String, bool)>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let spec =
            Spec::sample("v", if random.bool() { "rbd: {image: a}" } else { "csi: {driver: d, volumeHandle: h}" });
        let api = ApiClient::new(None, RateLimiter::new(0, 0)).now_or_never().unwrap().unwrap();
        Self {
            is_exclusive: random.u8(..4) == 0,
            random,
            now: Instant::now(),
            ledger: Ledger::new(spec.clone()),
            spec,
            events: EventRecorder::start(api, "node"),
            node: Node::default(),
            pods: BTreeMap::new(),
            pod_count: 0,
            under_way: None,
            crashes: BTreeSet::new(),
        }
    }

    fn add_pod(&mut self) {
        let mut pod = Pod::default();
        self.pod_count += 1;
        pod.meta.uid = self.pod_count.to_string();
        let request = Request {
            spec: Spec { label: (self.random.u8(..4) == 0).then(|| "other".into()), ..self.spec.clone() },
            pod: Arc::new(pod),
            events: self.events.clone(),
            read_only: false,
            is_asked_read_only: false,
            mount_options: Vec::new(),
            access_modes: vec![if self.is_exclusive {
                AccessMode::ReadWriteOncePod
            } else {
                AccessMode::ReadWriteOnce
            }],
            csi_driver: CsiDriver { requires_republish: self.spec.is_csi(), ..CsiDriver::default() },
            growth: None,
        };
        self.pods.insert(request.seat(), (Arc::new(request), Stage::Waiting));
    }

    /// What a pod's worker does when it gets to run, which after a crash may be late.
    fn sync(&mut self, seat: &Seat) {
        let (request, stage) = self.pods.get_mut(seat).unwrap();
        if *stage != Stage::Leaving {
            self.ledger.want(request.clone());
            *stage = if self.ledger.mounted(seat).is_some() { Stage::Running } else { *stage };
            return;
        }
        self.ledger.leave(&seat.pod);
        if self.ledger.departure(&seat.pod) == Some(Ok(())) {
            assert!(!self.node.mounts.contains(seat), "a pod's directory goes with a mount in it");
            self.pods.remove(seat);
            self.node.pod_dirs.remove(seat);
        }
    }

    fn begin(&mut self) {
        if let Next::Do(step) = self.ledger.begin(self.now) {
            self.under_way = Some(step);
        }
    }

    fn apply(&mut self, step: &Step) {
        let node = &mut self.node;
        match step {
            Step::Record(request) => {
                node.pod_dirs.extend(self.pods.contains_key(&request.seat()).then(|| request.seat()));
                node.record = Some((self.ledger.spec.clone(), self.ledger.seats()));
            }
            Step::Raise(Level::Claimed, _) => node.is_claimed = true,
            Step::Raise(Level::Attached, _) => node.is_attached = true,
            Step::Raise(_, request) => drop(node.staged.get_or_insert(request.spec.label.clone())),
            Step::Publish(request) | Step::Refresh(request) => {
                assert_eq!(node.staged.as_ref(), Some(&request.spec.label), "a pod gets a mount that is not its own");
                node.mounts.insert(request.seat());
            }
            Step::Refuse(..) => {}
            Step::Unpublish(seat) => drop(node.mounts.remove(seat)),
            Step::Lower(Level::Staged) => node.staged = None,
            Step::Lower(Level::Attached) => node.is_attached = false,
            Step::Lower(Level::Claimed) => node.is_claimed = false,
            Step::Lower(_) => node.record = None,
        }
    }

    fn finish(&mut self, has_effect: bool, has_succeeded: bool) {
        let Some(step) = self.under_way.take() else { return };
        if has_effect || has_succeeded {
            self.apply(&step);
        }
        if has_succeeded && !matches!(step, Step::Refuse(..)) {
            self.ledger.succeed(&step, Some(Mounted::default()));
        } else {
            self.ledger.fail(&step, "injected".into(), self.now);
        }
    }

    fn crash(&mut self) {
        if let Some(step) = self.under_way.take() {
            let has_effect = self.random.bool();
            self.crashes.insert((kind(&step), has_effect));
            if has_effect {
                self.apply(&step);
            }
        }
        let Node { record, mounts, pod_dirs, .. } = &self.node;
        let found = |seat: &Seat| match (pod_dirs.contains(seat), mounts.contains(seat) || self.spec.is_csi()) {
            (false, _) => Found::Abandoned,
            (true, false) => Found::Empty,
            (true, true) => Found::MaybeInUse,
        };
        self.ledger = match record {
            Some((spec, seats)) => {
                Ledger::rebuilt(spec.clone(), seats.iter().map(|it| (it.clone(), found(it))).collect())
            }
            None => Ledger::new(self.spec.clone()),
        };
        // The first list after a start has exactly what was rebuilt.
        self.node.is_claimed = record.is_some();
    }

    fn check(&self) {
        let node = &self.node;
        for (seat, _) in self.pods.iter().filter(|(_, (_, stage))| *stage == Stage::Running) {
            assert!(node.mounts.contains(seat), "a running pod has lost its mount: {node:?}");
        }
        let layers =
            [!node.mounts.is_empty(), node.staged.is_some(), node.is_attached, node.is_claimed, node.record.is_some()];
        assert!(layers.is_sorted(), "a layer stands without the one below it: {node:?}");
        assert!(node.record.iter().all(|(_, seats)| node.mounts.is_subset(seats)), "a mount has no record: {node:?}");
        assert!(!self.is_exclusive || node.mounts.len() <= 1, "ReadWriteOncePod is shared: {node:?}");
    }

    fn stir(&mut self) {
        let pod = self.random.choice(self.pods.keys().cloned());
        match (self.random.u8(..24), pod) {
            (0, _) if self.pods.len() < 3 => self.add_pod(),
            (1, Some(seat)) => self.pods.get_mut(&seat).unwrap().1 = Stage::Leaving,
            (2, _) if self.random.bool() => self.crash(),
            (3..6, _) => self.now += Duration::from_secs(self.random.u64(..60)),
            (6..11, Some(seat)) => self.sync(&seat),
            _ if self.under_way.is_none() => self.begin(),
            (roll, _) => self.finish(roll % 2 == 0, roll > 13),
        }
    }

    /// From here on nothing fails.
    fn settle(&mut self) {
        for _ in 0..40 {
            self.finish(true, true);
            self.check();
            self.pods.keys().cloned().collect::<Vec<_>>().iter().for_each(|seat| self.sync(seat));
            self.now += Duration::from_secs(20);
            self.begin();
        }
    }
}

fn kind(step: &Step) -> String {
    match step {
        Step::Record(_) => "record".into(),
        Step::Raise(level, _) => format!("raise {level:?}"),
        Step::Publish(_) => "publish".into(),
        Step::Refresh(_) => "refresh".into(),
        Step::Refuse(..) => "refuse".into(),
        Step::Unpublish(_) => "unpublish".into(),
        Step::Lower(level) => format!("lower {level:?}"),
    }
}

#[test]
fn no_volume_in_use_is_released_and_none_is_left_behind() {
    let mut crashes = BTreeSet::new();
    for seed in 0..400 {
        let mut world = World::new(seed);
        for _ in 0..400 {
            world.stir();
            world.check();
        }
        world.settle();
        let stages: Vec<Stage> = world.pods.values().map(|(_, stage)| *stage).collect();
        assert!(!stages.contains(&Stage::Leaving), "seed {seed}: a pod cannot leave");
        assert!(stages.is_empty() || stages.contains(&Stage::Running), "seed {seed}: no pod gets the volume");
        world.pods.values_mut().for_each(|(_, stage)| *stage = Stage::Leaving);
        world.settle();
        assert_eq!(world.node, Node::default(), "seed {seed}");
        assert!(world.ledger.is_done(), "seed {seed}");
        crashes.append(&mut world.crashes);
    }
    assert_eq!(crashes.len(), 12 * 2, "some step was never cut short: {crashes:?}");
}

#[test]
fn a_failed_mount_is_undone_before_the_next_try() {
    let mut world = (0..).map(World::new).find(|world| !world.spec.is_csi()).unwrap();
    world.add_pod();
    world.sync(&world.pods.keys().next().unwrap().clone());
    for _ in 0..10 {
        world.begin();
        world.finish(true, !matches!(world.under_way, Some(Step::Publish(_))));
    }
    assert_eq!((world.node.mounts.len(), world.node.staged), (0, None));
    assert!(matches!(world.ledger.begin(world.now), Next::Wait(Some(_))));
}

/// A CSI volume with this many running pods.
fn csi_world(pods: usize) -> World {
    let mut world = (0..).map(World::new).find(|world| world.spec.is_csi() && !world.is_exclusive).unwrap();
    while world.pods.len() < pods {
        world.add_pod();
        world.pods.retain(|_, (request, _)| request.spec.label.is_none());
    }
    world.settle();
    world
}

#[test]
fn a_hanging_unpublish_holds_up_only_its_pod_and_the_release() {
    let mut world = csi_world(2);
    let [first, second] = <[Seat; 2]>::try_from(world.pods.keys().cloned().collect::<Vec<_>>()).unwrap();
    world.finish(true, true);
    world.pods.get_mut(&first).unwrap().1 = Stage::Leaving;
    world.sync(&first);
    world.begin();
    let hanging = world.under_way.take().unwrap();
    assert!(world.ledger.runs_aside(&hanging));
    world.ledger.stall(&hanging, "it hangs");

    world.pods.get_mut(&second).unwrap().1 = Stage::Leaving;
    world.settle();
    assert_eq!(world.pods.keys().collect::<Vec<_>>(), [&first]);
    assert!(world.node.mounts.contains(&first) && world.node.staged.is_some());

    world.under_way = Some(hanging);
    world.settle();
    assert_eq!(world.node, Node::default());
}

#[test]
fn a_driver_that_begins_to_require_attaching_gets_the_volume_claimed_before_the_next_mount() {
    let mut world = csi_world(1);
    world.finish(true, true);
    world.spec.is_attachable = true;
    while world.pods.len() < 2 {
        world.add_pod();
        world.pods.retain(|_, (request, _)| request.spec.label.is_none());
    }
    world.node.is_claimed = false;
    world.pods.keys().cloned().collect::<Vec<_>>().iter().for_each(|seat| world.sync(seat));
    while world.node.mounts.len() < 2 {
        world.begin();
        world.finish(true, true);
    }
    assert!(world.node.is_claimed && world.node.record.is_some_and(|(spec, _)| spec.is_attachable));
}
