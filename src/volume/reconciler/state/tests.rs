//! A model test of one volume: pods come and go, operations fail before or after their effect, and keelet crashes.

use futures::FutureExt;
use keelet_model::{CsiDriverSpec, Pod};

use super::*;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::flow_control::RateLimiter;

/// Everything that outlives a crash.
#[derive(Debug, Default, PartialEq)]
struct Node {
    record: Option<(VolumeSpec, BTreeSet<PodVolume>)>,
    is_in_use: bool,
    is_attached: bool,
    /// Holds the SELinux label that the volume is mounted with.
    global_mount: Option<Option<String>>,
    mounts: BTreeSet<PodVolume>,
    pod_dirs: BTreeSet<PodVolume>,
}

#[derive(Clone, Copy, PartialEq)]
enum PodPhase {
    Waiting,
    Running,
    Terminating,
}

struct Model {
    random: fastrand::Rng,
    now: Instant,
    spec: VolumeSpec,
    is_exclusive: bool,
    events: EventRecorder,
    node: Node,
    pods: BTreeMap<PodVolume, (Arc<MountRequest>, PodPhase)>,
    pod_count: usize,
    state: VolumeState,
    in_progress: Option<Operation>,
    /// Each kind of operation that was cut short, and whether it had had its effect.
    crashes: BTreeSet<(String, bool)>,
}

impl Model {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let spec = VolumeSpec::sample(
            "v",
            if random.bool() { "rbd: {image: a}" } else { "csi: {driver: d, volumeHandle: h}" },
        );
        let api = ApiClient::new(None, RateLimiter::new(0, 0)).now_or_never().unwrap().unwrap();
        Self {
            is_exclusive: random.u8(..4) == 0,
            random,
            now: Instant::now(),
            state: VolumeState::new(spec.clone()),
            spec,
            events: EventRecorder::start(api, "node"),
            node: Node::default(),
            pods: BTreeMap::new(),
            pod_count: 0,
            in_progress: None,
            crashes: BTreeSet::new(),
        }
    }

    fn add_pod(&mut self) {
        let mut pod = Pod::default();
        self.pod_count += 1;
        pod.meta.uid = self.pod_count.to_string();
        let request = MountRequest {
            spec: VolumeSpec { selinux_label: (self.random.u8(..4) == 0).then(|| "other".into()), ..self.spec.clone() },
            pod: Arc::new(pod),
            events: self.events.clone(),
            read_only: false,
            is_read_only_in_pod: false,
            mount_options: Vec::new(),
            access_modes: vec![if self.is_exclusive {
                AccessMode::ReadWriteOncePod
            } else {
                AccessMode::ReadWriteOnce
            }],
            csi_driver: CsiDriverSpec { requires_republish: self.spec.is_csi(), ..CsiDriverSpec::default() },
            expansion: None,
        };
        self.pods.insert(request.pod_volume(), (Arc::new(request), PodPhase::Waiting));
    }

    /// Does what a pod's worker does when it gets to run, which after a crash may be late.
    fn sync(&mut self, pod_volume: &PodVolume) {
        let (request, phase) = self.pods.get_mut(pod_volume).unwrap();
        if *phase != PodPhase::Terminating {
            self.state.add_pod(request.clone());
            *phase = if self.state.mounted(pod_volume).is_some() { PodPhase::Running } else { *phase };
            return;
        }
        self.state.remove_pod(&pod_volume.pod);
        if self.state.unmount_progress(&pod_volume.pod) == UnmountProgress::Done {
            assert!(!self.node.mounts.contains(pod_volume), "a pod's directory goes with a mount in it");
            self.pods.remove(pod_volume);
            self.node.pod_dirs.remove(pod_volume);
        }
    }

    fn begin_next_operation(&mut self) {
        if let NextAction::Do(operation) = self.state.begin_next_operation(self.now) {
            self.in_progress = Some(operation);
        }
    }

    fn apply(&mut self, operation: &Operation) {
        let node = &mut self.node;
        match operation {
            Operation::Record(request) => {
                node.pod_dirs.extend(self.pods.contains_key(&request.pod_volume()).then(|| request.pod_volume()));
                node.record = Some((self.state.spec.clone(), self.state.pod_volumes()));
            }
            Operation::SetUp(Layer::InUse, _) => node.is_in_use = true,
            Operation::SetUp(Layer::Attached, _) => node.is_attached = true,
            Operation::SetUp(_, request) => drop(node.global_mount.get_or_insert(request.spec.selinux_label.clone())),
            Operation::Mount(request) | Operation::Refresh(request) => {
                assert_eq!(
                    node.global_mount.as_ref(),
                    Some(&request.spec.selinux_label),
                    "a pod gets a mount that is not its own"
                );
                node.mounts.insert(request.pod_volume());
            }
            Operation::Refuse(..) => {}
            Operation::Unmount(pod_volume) => drop(node.mounts.remove(pod_volume)),
            Operation::TearDown(Layer::DeviceMounted) => node.global_mount = None,
            Operation::TearDown(Layer::Attached) => node.is_attached = false,
            Operation::TearDown(Layer::InUse) => node.is_in_use = false,
            Operation::TearDown(_) => node.record = None,
        }
    }

    fn finish(&mut self, has_effect: bool, has_succeeded: bool) {
        let Some(operation) = self.in_progress.take() else { return };
        if has_effect || has_succeeded {
            self.apply(&operation);
        }
        if has_succeeded && !matches!(operation, Operation::Refuse(..)) {
            self.state.succeed(&operation, Some(MountedVolume::default()));
        } else {
            self.state.fail(&operation, "injected".into(), self.now);
        }
    }

    fn crash(&mut self) {
        if let Some(operation) = self.in_progress.take() {
            let has_effect = self.random.bool();
            self.crashes.insert((kind(&operation), has_effect));
            if has_effect {
                self.apply(&operation);
            }
        }
        let Node { record, mounts, pod_dirs, .. } = &self.node;
        let found = |pod_volume: &PodVolume| match (
            pod_dirs.contains(pod_volume),
            mounts.contains(pod_volume) || self.spec.is_csi(),
        ) {
            (false, _) => MountEvidence::Orphaned,
            (true, false) => MountEvidence::NotMounted,
            (true, true) => MountEvidence::MaybeInUse,
        };
        self.state = match record {
            Some((spec, pod_volumes)) => {
                VolumeState::reconstructed(spec.clone(), pod_volumes.iter().map(|it| (it.clone(), found(it))).collect())
            }
            None => VolumeState::new(self.spec.clone()),
        };
        // The first `volumesInUse` after a start has exactly the volumes that were reconstructed.
        self.node.is_in_use = record.is_some();
    }

    fn check(&self) {
        let node = &self.node;
        for (pod_volume, _) in self.pods.iter().filter(|(_, (_, phase))| *phase == PodPhase::Running) {
            assert!(node.mounts.contains(pod_volume), "a running pod has lost its mount: {node:?}");
        }
        let layers = [
            !node.mounts.is_empty(),
            node.global_mount.is_some(),
            node.is_attached,
            node.is_in_use,
            node.record.is_some(),
        ];
        assert!(layers.is_sorted(), "a layer stands without the one below it: {node:?}");
        assert!(
            node.record.iter().all(|(_, pod_volumes)| node.mounts.is_subset(pod_volumes)),
            "a mount has no record: {node:?}"
        );
        assert!(!self.is_exclusive || node.mounts.len() <= 1, "ReadWriteOncePod is shared: {node:?}");
    }

    fn take_random_action(&mut self) {
        let pod = self.random.choice(self.pods.keys().cloned());
        match (self.random.u8(..24), pod) {
            (0, _) if self.pods.len() < 3 => self.add_pod(),
            (1, Some(pod_volume)) => self.pods.get_mut(&pod_volume).unwrap().1 = PodPhase::Terminating,
            (2, _) if self.random.bool() => self.crash(),
            (3..6, _) => self.now += Duration::from_secs(self.random.u64(..60)),
            (6..11, Some(pod_volume)) => self.sync(&pod_volume),
            _ if self.in_progress.is_none() => self.begin_next_operation(),
            (roll, _) => self.finish(roll % 2 == 0, roll > 13),
        }
    }

    /// Runs on without any failure until nothing is left to do.
    fn settle(&mut self) {
        for _ in 0..40 {
            self.finish(true, true);
            self.check();
            self.pods.keys().cloned().collect::<Vec<_>>().iter().for_each(|pod_volume| self.sync(pod_volume));
            self.now += Duration::from_secs(20);
            self.begin_next_operation();
        }
    }
}

fn kind(operation: &Operation) -> String {
    match operation {
        Operation::Record(_) => "record".into(),
        Operation::SetUp(layer, _) => format!("set up {layer:?}"),
        Operation::Mount(_) => "mount".into(),
        Operation::Refresh(_) => "refresh".into(),
        Operation::Refuse(..) => "refuse".into(),
        Operation::Unmount(_) => "unmount".into(),
        Operation::TearDown(layer) => format!("tear down {layer:?}"),
    }
}

#[test]
fn no_volume_in_use_is_released_and_none_is_left_behind() {
    let mut crashes = BTreeSet::new();
    for seed in 0..400 {
        let mut model = Model::new(seed);
        for _ in 0..400 {
            model.take_random_action();
            model.check();
        }
        model.settle();
        let phases: Vec<PodPhase> = model.pods.values().map(|(_, phase)| *phase).collect();
        assert!(!phases.contains(&PodPhase::Terminating), "seed {seed}: a pod cannot leave");
        assert!(phases.is_empty() || phases.contains(&PodPhase::Running), "seed {seed}: no pod gets the volume");
        model.pods.values_mut().for_each(|(_, phase)| *phase = PodPhase::Terminating);
        model.settle();
        assert_eq!(model.node, Node::default(), "seed {seed}");
        assert!(model.state.is_done(), "seed {seed}");
        crashes.append(&mut model.crashes);
    }
    assert_eq!(crashes.len(), 12 * 2, "some operation was never cut short: {crashes:?}");
}

#[test]
fn a_failed_mount_is_undone_before_the_next_try() {
    let mut model = (0..).map(Model::new).find(|model| !model.spec.is_csi()).unwrap();
    model.add_pod();
    model.sync(&model.pods.keys().next().unwrap().clone());
    for _ in 0..10 {
        model.begin_next_operation();
        model.finish(true, !matches!(model.in_progress, Some(Operation::Mount(_))));
    }
    assert_eq!((model.node.mounts.len(), model.node.global_mount), (0, None));
    assert!(matches!(model.state.begin_next_operation(model.now), NextAction::Wait(Some(_))));
}

/// Returns the model of a CSI volume with this many running pods.
fn csi_model(pods: usize) -> Model {
    let mut model = (0..).map(Model::new).find(|model| model.spec.is_csi() && !model.is_exclusive).unwrap();
    while model.pods.len() < pods {
        model.add_pod();
        model.pods.retain(|_, (request, _)| request.spec.selinux_label.is_none());
    }
    model.settle();
    model
}

#[test]
fn a_hanging_unmount_holds_up_only_its_pod_and_the_detach() {
    let mut model = csi_model(2);
    let [first, second] = <[PodVolume; 2]>::try_from(model.pods.keys().cloned().collect::<Vec<_>>()).unwrap();
    model.finish(true, true);
    model.pods.get_mut(&first).unwrap().1 = PodPhase::Terminating;
    model.sync(&first);
    model.begin_next_operation();
    let hanging = model.in_progress.take().unwrap();
    assert!(model.state.runs_concurrently(&hanging));
    model.state.report_slow(&hanging, "it hangs");

    model.pods.get_mut(&second).unwrap().1 = PodPhase::Terminating;
    model.settle();
    assert_eq!(model.pods.keys().collect::<Vec<_>>(), [&first]);
    assert!(model.node.mounts.contains(&first) && model.node.global_mount.is_some());

    model.in_progress = Some(hanging);
    model.settle();
    assert_eq!(model.node, Node::default());
}

#[test]
fn a_mounted_volume_stays_in_use_when_its_driver_ceases_to_require_attaching() {
    let mut model = csi_model(1);
    let mut mount_for = |pods, is_attachable| {
        model.spec.is_attachable = is_attachable;
        while model.pods.len() < pods {
            model.add_pod();
            model.pods.retain(|_, (request, _)| request.spec.selinux_label.is_none());
        }
        for (request, _) in model.pods.values_mut() {
            Arc::make_mut(request).spec.is_attachable = is_attachable;
        }
        model.pods.keys().cloned().collect::<Vec<_>>().iter().for_each(|pod_volume| model.sync(pod_volume));
        model.finish(true, true);
        while model.node.mounts.len() < pods {
            model.begin_next_operation();
            model.finish(true, true);
        }
    };
    mount_for(2, true);
    mount_for(3, false);
    assert!(model.node.record.is_some_and(|(spec, _)| spec.is_attachable));
}

#[test]
fn a_driver_that_begins_to_require_attaching_gets_the_volume_reported_in_use_before_the_next_mount() {
    let mut model = csi_model(1);
    model.finish(true, true);
    model.spec.is_attachable = true;
    while model.pods.len() < 2 {
        model.add_pod();
        model.pods.retain(|_, (request, _)| request.spec.selinux_label.is_none());
    }
    model.node.is_in_use = false;
    model.pods.keys().cloned().collect::<Vec<_>>().iter().for_each(|pod_volume| model.sync(pod_volume));
    while model.node.mounts.len() < 2 {
        model.begin_next_operation();
        model.finish(true, true);
    }
    assert!(model.node.is_in_use && model.node.record.is_some_and(|(spec, _)| spec.is_attachable));
}
