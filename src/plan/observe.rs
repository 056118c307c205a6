//! Reads one queue from the lock folder: its waiters, its holders, and the obstacles that the waiters have found.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::planner::{self, ObstacleState};
use crate::booking::Calendar;
use crate::config::Config;
use crate::gpu::{Links, Uuid};
use crate::ledger::{
    self, Excess, Holder, Id, Ledger, Obstacle, ObstacleKind, Place, QueueEntry, Reservation, TicketLabel, Turn, compat,
};
use crate::sys;
use crate::units::WHOLE;

/// The most times that one reading lists the queue again.
const MAX_LISTINGS: usize = 4;

/// One queue as it was at one moment.
pub struct Observation {
    /// The host's uptime.
    pub now: Duration,
    /// The time of day at `now`.
    pub clock: Timestamp,
    /// Empty in a nested queue, which only divides what its parent has.
    pub calendar: Rc<Calendar>,
    /// The GPUs that any waiter has listed with `compat::list_set_aside`.
    pub(super) set_aside: BTreeSet<Uuid>,
    /// The waiters, in the order of their places.
    pub entries: Vec<QueueEntry>,
    /// The reservations that compete with these waiters.
    pub reservations: Vec<Reservation>,
    /// The parent's part of each GPU, in a nested queue.
    pub(super) capacities: BTreeMap<Uuid, u64>,
    /// When each waiting user was last given GPUs. Empty if only one user waits.
    pub(super) served: BTreeMap<u32, Duration>,
    /// The same users' turns that `--next` has left over.
    pub(super) left_over_turns: BTreeMap<u32, Vec<Turn>>,
    /// The owner and the turn of each waiter that is too deep in the queue to be read.
    pub(super) unread: Vec<(u32, Turn)>,
    obstacles: HashMap<ObstacleKey, Obstacle>,
    /// The GPUs that are still in the mask of a process whose hold has expired.
    pub(super) after_expired_hold: Vec<Uuid>,
    /// False if we are so deep in the queue that other waiters skip our label.
    pub others_read_our_label: bool,
    pub links: Option<Rc<Links>>,
    /// One waiter's id, and its cost for each GPU. Other waiters need not know the costs, because any of the GPUs would
    /// serve that waiter.
    pub costs: Option<(Id, BTreeMap<Uuid, u64>)>,
}

/// A GPU, and the id of the rule under which the obstacle counts. With None, it counts for every waiter.
type ObstacleKey = (Uuid, Option<u64>);

impl Observation {
    /// Reads the reservations, and as many waiters as a plan needs. Our own entry (`me`) is taken from memory.
    ///
    /// `places` must have been listed before this call. A waiter that is served meanwhile is then seen twice, and not
    /// missed.
    pub fn read(
        config: &Config,
        ledger: &Ledger,
        parent: Option<&Holder>,
        places: &[Place],
        me: Option<&QueueEntry>,
    ) -> Result<Observation> {
        let calendar = if parent.is_none() { Calendar::read(config)? } else { Calendar::default() };
        let mut reservations = ledger.reservations()?;
        let mut queue = QueueReading::read(ledger, parent, places, me, &reservations)?;
        // A placeholder that has gone may have a successor, which is newer than our list of places.
        let mut listed = Cow::Borrowed(places);
        for _ in 0..MAX_LISTINGS {
            let places = queue.has_lost_placeholder.then(|| ledger.places(parent.map(Holder::key))).transpose()?;
            let Some(places) = places.filter(|places| *places != *listed) else { break };
            queue =
                QueueReading { has_any_gone: true, ..QueueReading::read(ledger, parent, &places, me, &reservations)? };
            listed = Cow::Owned(places);
        }
        // A waiter that has gone may be a holder by now.
        if queue.has_any_gone {
            reservations = ledger.reservations()?;
        }
        // We have no claim now, so a claim with our id is a forgery or a leftover.
        for reservation in &mut reservations {
            if me.is_some_and(|me| me.place.id == reservation.holder.id) {
                reservation.holder.id = Id::from_bits(0);
            }
        }
        let seen = Observation::of(ledger, parent, queue.entries, reservations, calendar.into());
        Ok(Observation { others_read_our_label: queue.others_read_our_label, unread: queue.unread, ..seen })
    }

    /// Makes an observation from what the caller has read. `entries` must have been read before `reservations`.
    pub fn of(
        ledger: &Ledger,
        parent: Option<&Holder>,
        mut entries: Vec<QueueEntry>,
        mut reservations: Vec<Reservation>,
        calendar: Rc<Calendar>,
    ) -> Observation {
        reservations.retain(|r| r.holder.parent_key() == parent.map(Holder::key));
        // A waiter that was served between the two readings counts only as a holder.
        entries.retain(|entry| !reservations.iter().any(|r| r.holder.key() == entry.key()));
        let users = rival_users(&entries);
        let served = users.iter().filter_map(|user| Some((*user, ledger.last_served(*user)?))).collect();
        let left_over_turns = users.iter().map(|user| (*user, ledger.left_over_turns(*user))).collect();
        let parents_claims = parent.iter().flat_map(|parent| &parent.claims);
        let capacities = parents_claims.map(|(gpu, portion)| (gpu.clone(), portion.parts)).collect();
        let obstacles = published_obstacles(&entries);
        Observation {
            now: sys::uptime(),
            clock: Timestamp::now(),
            calendar: if parent.is_none() { calendar } else { Rc::default() },
            set_aside: awake_labels(&entries).flat_map(compat::listed_as_set_aside).cloned().collect(),
            after_expired_hold: ledger.gpus_of_expired_holds(),
            entries,
            reservations,
            capacities,
            served,
            left_over_turns,
            unread: Vec::new(),
            obstacles,
            others_read_our_label: true,
            links: None,
            costs: None,
        }
    }

    /// Drops the published obstacles of a GPU that the driver now shows clear by this rule. A lock stays.
    pub fn note_clear(&mut self, gpu: &Uuid, rule: u64) {
        self.obstacles.remove(&(gpu.clone(), Some(rule)));
        self.obstacles.retain(|(other, _), obstacle| other != gpu || obstacle.kind != ObstacleKind::Failing);
    }

    /// Adds an obstacle that the caller has found, judging by this rule.
    pub fn note_obstacle(&mut self, obstacle: &Obstacle, rule: u64) {
        // Two waiters that see the same obstacle must agree on when it began.
        let known = self.obstacles.get(&key(obstacle, rule)).map_or(Duration::MAX, |known| known.lasting_from);
        self.obstacles.insert(
            key(obstacle, rule),
            Obstacle { lasting_from: obstacle.lasting_from.min(known), ..obstacle.clone() },
        );
    }

    /// How much of a GPU is claimed in this queue's reservations.
    pub fn taken(&self, gpu: &Uuid) -> u64 {
        self.reservations.iter().filter_map(|r| r.holder.claims.get(gpu)).map(|portion| portion.parts).sum()
    }

    pub fn holders_of<'a>(&'a self, gpu: &'a Uuid) -> impl Iterator<Item = &'a Reservation> {
        self.reservations.iter().filter(|r| r.holder.claims.contains_key(gpu))
    }

    /// Whether outside use of a GPU can matter to a request for this many parts.
    ///
    /// A GPU that has jobs counts as in use by them. The exception is a request that would preempt them all. It must
    /// know who else is on the GPU, or it would end them for nothing.
    pub fn can_be_busy(&self, gpu: &Uuid, parts: u64) -> bool {
        self.holders_of(gpu).all(|r| r.gives_way() && r.holder.claims[gpu].parts + parts > WHOLE)
    }

    /// The obstacle that keeps a waiter off a GPU, if any.
    pub fn obstacle(&self, label: &TicketLabel, gpu: &Uuid) -> Option<&Obstacle> {
        let applies = |obstacle: &&Obstacle| {
            let parts = share_wanted(label, gpu);
            match obstacle.kind {
                ObstacleKind::Full => {
                    parts.is_some_and(|parts| self.taken(gpu) + parts + obstacle.excess.total() > WHOLE)
                }
                _ => self.can_be_busy(gpu, parts.unwrap_or(WHOLE)),
            }
        };
        self.find_obstacle(gpu, None).or_else(|| self.find_obstacle(gpu, Some(label.want.rule)).filter(applies))
    }

    fn find_obstacle(&self, gpu: &Uuid, rule: Option<u64>) -> Option<&Obstacle> {
        // This is the usual case, and it saves copying the UUID.
        if self.obstacles.is_empty() {
            return None;
        }
        self.obstacles.get(&(gpu.clone(), rule))
    }

    /// The memory on a GPU that is in use beyond its shares. It matters only to a waiter that wants a share.
    pub(super) fn excess(&self, label: &TicketLabel, gpu: &Uuid) -> Excess {
        if label.share.is_none() {
            return Excess::default();
        }
        self.find_obstacle(gpu, Some(label.want.rule)).map(|obstacle| obstacle.excess).unwrap_or_default()
    }

    /// The GPUs that a waiter has no hope of for now. `barred` are those that bookings keep from it.
    pub fn lastingly_blocked(&self, label: &TicketLabel, wait: &planner::WaitVerdict, barred: &[Uuid]) -> Vec<Uuid> {
        let is_blocked = |gpu: &&Uuid| {
            wait.is_over_cap || barred.contains(gpu) || self.obstacle_state(label, gpu) == ObstacleState::Lasting
        };
        label.want.gpus.iter().filter(is_blocked).cloned().collect()
    }

    /// Whether a waiter has an obstacle on a GPU, and whether that is expected to pass.
    pub(super) fn obstacle_state(&self, label: &TicketLabel, gpu: &Uuid) -> ObstacleState {
        let Some(obstacle) = self.obstacle(label, gpu) else { return ObstacleState::Clear };
        let fits_once_shares_end =
            obstacle.kind == ObstacleKind::Full && share_wanted(label, gpu) <= WHOLE.checked_sub(obstacle.excess.other);
        if fits_once_shares_end {
            ObstacleState::Clear
        } else if self.now < obstacle.lasting_from {
            ObstacleState::Recent
        } else {
            ObstacleState::Lasting
        }
    }
}

/// The waiters that a plan needs, which in a long queue are only a few.
#[derive(Default)]
struct QueueReading {
    entries: Vec<QueueEntry>,
    unread: Vec<(u32, Turn)>,
    /// Some waiter has left since the places were listed.
    has_any_gone: bool,
    has_lost_placeholder: bool,
    others_read_our_label: bool,
}

impl QueueReading {
    /// Of the waiters that want the same, this reads only as many as could start, and one more.
    fn read(
        ledger: &Ledger,
        parent: Option<&Holder>,
        places: &[Place],
        me: Option<&QueueEntry>,
        reservations: &[Reservation],
    ) -> Result<QueueReading> {
        let mut queue = QueueReading { others_read_our_label: true, ..QueueReading::default() };
        // For each priority and shape, how many more waiters to read.
        let mut quotas: BTreeMap<(i32, u64), usize> = BTreeMap::new();
        // A shape is a hash of the user too.
        let mut owners: BTreeMap<u64, u32> = BTreeMap::new();
        for place in places_with_ours(places, me.map(|me| &me.place)) {
            let group = (place.priority.0, place.shape);
            let is_needed = quotas.get(&group) != Some(&0);
            let entry = match me {
                Some(me) if me.place.id == place.id => {
                    queue.others_read_our_label = is_needed;
                    Some(me.clone())
                }
                _ if is_needed => ledger.queue_entry(place)?,
                _ => {
                    queue.unread.extend(owners.get(&place.shape).map(|owner| (*owner, place.turn())));
                    continue;
                }
            };
            queue.has_lost_placeholder |= place.is_placeholder() && entry.as_ref().is_none_or(|it| it.label.is_none());
            let Some(entry) = entry else {
                queue.has_any_gone = true;
                continue;
            };
            if entry.is_awake && is_needed {
                if let Some(label) = &entry.label {
                    let quota =
                        quotas.entry(group).or_insert_with(|| how_many_could_start(label, parent, reservations) + 1);
                    let count = (*quota).min(place.waiters());
                    let count = if count > 1 && label.is_small_enough_to_copy() { count } else { 1 };
                    *quota -= count;
                    queue.entries.extend(std::iter::repeat_n(&entry, count - 1).cloned());
                } else if entry.place.is_bare() {
                    // Of the waiters that have no room for a label, only the first of each group is ever rung.
                    quotas.insert(group, 0);
                }
            }
            owners.insert(place.shape, entry.owner);
            queue.entries.push(entry);
        }
        Ok(queue)
    }
}

/// The places in order, with our own exactly once, whether or not it was listed.
fn places_with_ours<'a>(places: &'a [Place], ours: Option<&'a Place>) -> impl Iterator<Item = &'a Place> {
    let (ahead, behind) = places.split_at(places.partition_point(|place| ours.is_some_and(|ours| place < ours)));
    let is_anothers = move |place: &&Place| ours.is_none_or(|ours| ours.id != place.id);
    ahead.iter().filter(is_anothers).chain(ours).chain(behind.iter().filter(is_anothers))
}

/// At most how many waiters with this label could start, once the holders that are ending or give way have gone.
fn how_many_could_start(label: &TicketLabel, parent: Option<&Holder>, reservations: &[Reservation]) -> usize {
    let staying = || reservations.iter().filter(|r| r.stage.patience().is_zero() && !r.gives_way()).map(|r| &r.holder);
    let fitting = label.want.gpus.iter().enumerate().map(|(at, gpu)| {
        let room = WHOLE.saturating_sub(ledger::taken(staying(), parent.map(Holder::key), gpu));
        label.parts(at).map_or(1, |parts| room / parts).min(room)
    });
    fitting.sum::<u64>() as usize / label.want.count.max(1)
}

/// The users who wait. None if there is only one, because what decides between users need not be read then.
fn rival_users(entries: &[QueueEntry]) -> BTreeSet<u32> {
    let users: BTreeSet<_> = entries.iter().map(|entry| entry.owner).collect();
    if users.len() > 1 { users } else { BTreeSet::new() }
}

fn awake_labels(entries: &[QueueEntry]) -> impl DoubleEndedIterator<Item = &TicketLabel> {
    entries.iter().filter(|entry| entry.is_awake).flat_map(|entry| &entry.label)
}

/// The obstacles in the labels of the waiters that are awake. If two labels differ, the earlier waiter's wins.
fn published_obstacles(entries: &[QueueEntry]) -> HashMap<ObstacleKey, Obstacle> {
    let mut obstacles = HashMap::new();
    for label in awake_labels(entries).rev() {
        for obstacle in label.state.found_obstacles() {
            obstacles.insert(key(obstacle, label.want.rule), obstacle.clone());
        }
    }
    obstacles
}

fn key(obstacle: &Obstacle, rule: u64) -> ObstacleKey {
    (obstacle.gpu.clone(), obstacle.kind.depends_on_rule().then_some(rule))
}

/// How many parts of a GPU a waiter wants. None if it wants whole GPUs, or does not want this one.
fn share_wanted(label: &TicketLabel, gpu: &Uuid) -> Option<u64> {
    label.parts(label.want.gpus.iter().position(|other| other == gpu)?)
}
