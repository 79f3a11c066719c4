//! What is wanted of one volume, what has been done to it, and so what comes next. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelet_model::{AccessMode, Storage};
use tokio::time::Instant;

use crate::flow_control::BackOff;
use crate::volume::Mounted;
use crate::volume::spec::{Request, Seat, Spec};

const SET_UP_DELAYS: BackOff = BackOff::new(Duration::from_millis(500), Duration::from_secs(122));
/// Short, because another node may be waiting for the volume.
const TEAR_DOWN_DELAYS: BackOff = BackOff::new(Duration::from_millis(100), Duration::from_secs(10));

/// What pods share, from the bottom up. It is built in this order and taken down in reverse.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub enum Level {
    Nothing,
    Recorded,
    /// Listed in the Node's `volumesInUse`.
    Claimed,
    Attached,
    /// Mapped or logged in, and mounted once for the node.
    Staged,
}

impl Level {
    const ALL: [Self; 5] = [Self::Nothing, Self::Recorded, Self::Claimed, Self::Attached, Self::Staged];

    fn above(self) -> Option<Self> {
        Self::ALL.get(self as usize + 1).copied()
    }

    fn below(self) -> Self {
        Self::ALL[(self as usize).saturating_sub(1)]
    }
}

#[derive(Clone)]
pub enum Step {
    /// Writes the record, with this pod's seat in it.
    Record(Arc<Request>),
    Raise(Level, Arc<Request>),
    Publish(Arc<Request>),
    /// Publishes again or expands, beside running containers.
    Refresh(Arc<Request>),
    /// Only tells the pod why it has to wait.
    Refuse(Arc<Request>, String),
    Unpublish(Seat),
    Lower(Level),
}

impl Step {
    pub fn request(&self) -> Option<&Arc<Request>> {
        match self {
            Self::Record(request)
            | Self::Raise(_, request)
            | Self::Publish(request)
            | Self::Refresh(request)
            | Self::Refuse(request, _) => Some(request),
            Self::Unpublish(_) | Self::Lower(_) => None,
        }
    }
}

pub enum Next {
    Do(Step),
    /// Until this time, or until a pod comes or goes.
    Wait(Option<Instant>),
    /// Nothing of the volume is wanted or left.
    Done,
}

/// What the node showed of a seat when keelet started.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub enum Found {
    /// Its pod has no directory for it, so no container has it and nobody will ask for its removal.
    Abandoned,
    Empty,
    MaybeInUse,
}

enum Wish {
    /// Found on the node, and its pod has yet to be heard from.
    Unknown,
    Wanted(Arc<Request>),
    Gone,
}

#[derive(PartialEq)]
enum Phase {
    /// It has no part in the volume, and may have to wait for others to leave.
    Outside,
    /// It keeps the volume, but nothing is mounted for it.
    Reserved,
    /// Something may be mounted for it, which no container has been given.
    Tried,
    /// Containers may be using it.
    Doubtful,
    Published(Mounted),
}

struct User {
    wish: Wish,
    phase: Phase,
    is_recorded: bool,
    is_stale: bool,
    /// Its seat is being cleared, which may go on beside other steps.
    is_unpublishing: bool,
    retry: Retry,
}

impl User {
    fn new(wish: Wish, phase: Phase) -> Self {
        Self {
            wish,
            phase,
            is_recorded: false,
            is_stale: false,
            is_unpublishing: false,
            retry: Retry::new(SET_UP_DELAYS),
        }
    }

    fn may_be_mounted(&self) -> bool {
        !matches!(self.phase, Phase::Outside | Phase::Reserved)
    }
}

struct Retry {
    delays: BackOff,
    not_before: Option<Instant>,
    problem: Option<String>,
}

impl Retry {
    fn new(delays: BackOff) -> Self {
        Self { delays, not_before: None, problem: None }
    }

    fn is_due(&self, now: Instant) -> bool {
        self.not_before.is_none_or(|at| at <= now)
    }

    fn fail(&mut self, problem: String, now: Instant) {
        self.not_before = Some(now + self.delays.step());
        self.problem = Some(problem);
    }
}

pub struct Ledger {
    pub spec: Spec,
    /// All up to this level is known to stand.
    reached: Level,
    /// Nothing above this level can exist.
    touched: Level,
    users: BTreeMap<Seat, User>,
    /// After a failure, what nobody uses is undone rather than kept until the next try.
    must_roll_back: bool,
    lowering: Retry,
}

impl Ledger {
    pub fn new(spec: Spec) -> Self {
        let reached = Level::Nothing;
        let touched = Level::Nothing;
        let lowering = Retry::new(TEAR_DOWN_DELAYS);
        Self { spec, reached, touched, users: BTreeMap::new(), must_roll_back: false, lowering }
    }

    /// For a volume from before a restart. Any step may have been done, and none is known to be.
    pub fn rebuilt(spec: Spec, seats: BTreeMap<Seat, Found>) -> Self {
        let users = seats.into_iter().map(|(seat, found)| match found {
            Found::Abandoned => (seat, User::new(Wish::Gone, Phase::Doubtful)),
            Found::Empty => (seat, User::new(Wish::Unknown, Phase::Reserved)),
            Found::MaybeInUse => (seat, User::new(Wish::Unknown, Phase::Doubtful)),
        });
        Self { touched: Level::Staged, users: users.collect(), ..Self::new(spec) }
    }

    /// Returns whether there may be something new to do.
    pub fn want(&mut self, request: Arc<Request>) -> bool {
        let user = self.users.entry(request.seat()).or_insert_with(|| User::new(Wish::Unknown, Phase::Outside));
        let is_known = matches!(&user.wish, Wish::Wanted(known) if known.spec == request.spec);
        if matches!(user.wish, Wish::Gone) {
            user.retry = Retry::new(SET_UP_DELAYS);
        }
        user.is_stale = request.has_upkeep() && matches!(user.phase, Phase::Published(_));
        user.wish = Wish::Wanted(request);
        !is_known || user.is_stale
    }

    /// The pod's containers must have ended. Returns whether it had a seat here.
    pub fn leave(&mut self, pod: &str) -> bool {
        let mut had_seat = false;
        self.users.retain(|seat, user| {
            if seat.pod == pod && !matches!(user.wish, Wish::Gone) {
                user.wish = Wish::Gone;
                user.retry = Retry::new(TEAR_DOWN_DELAYS);
                had_seat = true;
            }
            seat.pod != pod || user.may_be_mounted()
        });
        if had_seat {
            self.make_way();
        }
        had_seat
    }

    /// Ends every back-off.
    pub fn hurry(&mut self) {
        self.users.values_mut().map(|user| &mut user.retry).chain([&mut self.lowering]).for_each(|retry| {
            retry.not_before = None;
        });
    }

    pub fn mounted(&self, seat: &Seat) -> Option<&Mounted> {
        match &self.users.get(seat)?.phase {
            Phase::Published(mounted) => Some(mounted),
            _ => None,
        }
    }

    /// `None` while the pod's seats are being cleared. After that, success or the latest failure.
    pub fn departure(&self, pod: &str) -> Option<Result<(), String>> {
        let mut own = self.users.iter().filter(|(seat, _)| seat.pod == pod).peekable();
        match own.peek() {
            None => Some(Ok(())),
            Some(_) => own.find_map(|(_, user)| user.retry.problem.clone()).map(Err),
        }
    }

    /// The seats that belong in the record.
    pub fn seats(&self) -> BTreeSet<Seat> {
        self.users.iter().filter(|(_, user)| user.phase != Phase::Outside).map(|(seat, _)| seat.clone()).collect()
    }

    pub fn is_done(&self) -> bool {
        self.users.is_empty() && self.touched == Level::Nothing
    }

    /// Chooses the next step, and assumes from now on that it may have had its effect.
    pub fn begin(&mut self, now: Instant) -> Next {
        self.follow_driver();
        let Some(step) = self.plan(now) else {
            let retries = self.users.values().map(|user| &user.retry).chain([&self.lowering]);
            let next = retries.filter_map(|retry| retry.not_before).filter(|at| *at > now).min();
            return if self.is_done() { Next::Done } else { Next::Wait(next) };
        };
        let user = seat_of(&step).and_then(|seat| self.users.get_mut(&seat));
        match (&step, user) {
            (Step::Record(request), Some(user)) => {
                if user.phase == Phase::Outside {
                    user.phase = Phase::Reserved;
                }
                if self.touched == Level::Nothing || self.spec.is_partial {
                    self.spec = request.spec.clone();
                }
                self.touched = self.touched.max(Level::Recorded);
            }
            (Step::Raise(level, _), _) => {
                self.touched = self.touched.max(*level);
                self.lowering = Retry::new(TEAR_DOWN_DELAYS);
            }
            (Step::Publish(_), Some(user)) if user.phase == Phase::Reserved => user.phase = Phase::Tried,
            (Step::Refresh(_), Some(user)) => user.is_stale = false,
            (Step::Unpublish(_), Some(user)) => {
                user.phase = Phase::Tried;
                user.is_unpublishing = true;
            }
            (Step::Lower(level), _) => self.reached = self.reached.min(level.below()),
            _ => {}
        }
        Next::Do(step)
    }

    /// `mounted` comes from publishing.
    pub fn succeed(&mut self, step: &Step, mounted: Option<Mounted>) {
        let seat = seat_of(step);
        match (step, seat.as_ref().and_then(|seat| self.users.get_mut(seat))) {
            (Step::Record(_), Some(user)) if user.phase != Phase::Outside => {
                user.is_recorded = true;
                self.reached = self.reached.max(Level::Recorded);
            }
            (Step::Raise(level, _), _) => self.reached = *level,
            (Step::Publish(request), Some(user)) => {
                // A mapping from before a restart is published as it is, and must not wait for its record in Ceph.
                user.is_stale = matches!(request.spec.storage, Storage::Rbd(_));
                user.phase = mounted.map_or(Phase::Doubtful, Phase::Published);
                self.must_roll_back = false;
            }
            (Step::Unpublish(_), Some(user)) if matches!(user.wish, Wish::Gone) => {
                self.users.retain(|other, _| Some(other) != seat.as_ref());
                self.make_way();
            }
            (Step::Unpublish(_), Some(user)) => {
                user.phase = Phase::Reserved;
                user.is_unpublishing = false;
            }
            (Step::Lower(level), _) => {
                self.touched = level.below();
                self.must_roll_back = false;
                self.lowering = Retry::new(TEAR_DOWN_DELAYS);
            }
            _ => {}
        }
    }

    pub fn fail(&mut self, step: &Step, problem: String, now: Instant) {
        match step {
            // A CSI driver may still be at work after its failure, so its volume stays for as long as it is wanted.
            Step::Raise(Level::Staged, _) | Step::Publish(_) if !self.spec.is_csi() => {
                self.must_roll_back = true;
                self.reached = self.reached.min(Level::Attached);
            }
            Step::Unpublish(_) | Step::Lower(_) => self.must_roll_back = false,
            _ => {}
        }
        match (step, seat_of(step).and_then(|seat| self.users.get_mut(&seat))) {
            (Step::Lower(_), _) => self.lowering.fail(problem, now),
            (Step::Refresh(_), _) | (_, None) => {}
            (_, Some(user)) => {
                user.is_unpublishing = false;
                user.retry.fail(problem, now);
            }
        }
    }

    /// Whether other steps go on beside this one. A CSI driver that hangs on one pod's mount still serves the others.
    pub fn runs_aside(&self, step: &Step) -> bool {
        self.spec.is_csi() && matches!(step, Step::Unpublish(_))
    }

    /// Tells the pods whose departure waits for this step that it is taking long.
    pub fn stall(&mut self, step: &Step, problem: &str) {
        let only = seat_of(step).filter(|_| self.runs_aside(step));
        let held_up = self.users.iter_mut().filter(|(seat, _)| only.as_ref().is_none_or(|only| only == *seat));
        for (_, user) in held_up.filter(|(_, user)| matches!(user.wish, Wish::Gone)) {
            user.retry.problem = Some(problem.into());
        }
    }

    /// A CSIDriver that begins to require attaching makes the volume need a claim, which it then keeps to its end.
    fn follow_driver(&mut self) {
        let needs_attaching = |user: &User| {
            user.phase != Phase::Outside && matches!(&user.wish, Wish::Wanted(request) if request.spec.is_attachable)
        };
        if self.spec.is_csi() && !self.spec.is_attachable && self.users.values().any(needs_attaching) {
            self.spec.is_attachable = true;
            self.reached = self.reached.min(Level::Recorded);
            self.users.values_mut().for_each(|user| user.is_recorded = false);
        }
    }

    /// Those who could not have the volume as it was get another try, on a fresh one if possible.
    fn make_way(&mut self) {
        for user in self.users.values_mut().filter(|user| matches!(user.wish, Wish::Wanted(_))) {
            self.must_roll_back |= user.retry.not_before.take().is_some() && !self.spec.is_csi();
        }
    }

    fn plan(&self, now: Instant) -> Option<Step> {
        let is_to_be_cleared = |user: &User| match user.wish {
            _ if user.is_unpublishing => false,
            Wish::Gone => user.retry.is_due(now),
            _ => self.must_roll_back && user.phase == Phase::Tried,
        };
        if let Some((seat, _)) = self.users.iter().find(|(_, user)| is_to_be_cleared(user)) {
            return Some(Step::Unpublish(seat.clone()));
        }
        if self.must_roll_back && self.touched == Level::Staged && !self.users.values().any(User::may_be_mounted) {
            return Some(Step::Lower(Level::Staged));
        }
        // Writers come first, since the first pod decides whether the node's mount is writable.
        let due = self.users.values().filter(|user| user.retry.is_due(now) && !user.is_unpublishing);
        let set_ups = due.filter_map(|user| self.set_up(user));
        let set_up = set_ups.min_by_key(|step| step.request().is_some_and(|request| request.read_only));
        let is_vacant = self.users.values().all(|user| user.phase == Phase::Outside);
        let may_lower = is_vacant && self.touched > Level::Nothing && self.lowering.is_due(now);
        match set_up {
            None | Some(Step::Refuse(..)) if may_lower => Some(Step::Lower(self.touched)),
            other => other,
        }
    }

    fn set_up(&self, user: &User) -> Option<Step> {
        let Wish::Wanted(request) = &user.wish else { return None };
        let request = request.clone();
        if let Phase::Published(_) = user.phase {
            return user.is_stale.then_some(Step::Refresh(request));
        }
        Some(match (self.objection(user, &request), self.reached.above()) {
            (Some(objection), _) => Step::Refuse(request, objection),
            _ if !user.is_recorded => Step::Record(request),
            (_, Some(level)) => Step::Raise(level, request),
            (_, None) => Step::Publish(request),
        })
    }

    fn objection(&self, user: &User, request: &Request) -> Option<String> {
        let is_rival =
            |(seat, other): (&Seat, &User)| seat.pod != request.pod.meta.uid && other.phase != Phase::Outside;
        let is_exclusive = request.access_modes.contains(&AccessMode::ReadWriteOncePod);
        if is_exclusive && user.phase == Phase::Outside && self.users.iter().any(is_rival) {
            return Some("it is ReadWriteOncePod, and another pod uses it".into());
        }
        // The label of a volume that this very pod has mounted is right, whatever could be read of it.
        let label = if user.phase == Phase::Outside { &request.spec.label } else { &self.spec.label };
        let wanted = Spec { label: label.clone(), ..request.spec.clone() };
        let difference = self.spec.mismatch(&wanted).filter(|_| self.touched > Level::Nothing)?;
        Some(format!("it is set up on this node with {difference}, until its other pods have gone"))
    }
}

fn seat_of(step: &Step) -> Option<Seat> {
    match step {
        Step::Unpublish(seat) => Some(seat.clone()),
        other => other.request().map(|request| request.seat()),
    }
}

#[cfg(test)]
mod tests;
