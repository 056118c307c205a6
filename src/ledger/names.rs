//! The name of every file in the lock folder. docs/protocol.md explains them.
//!
//! Several versions of gpulock use one folder at once, so these names never change. A later version may add fields at
//! the end of a claim's or a ticket's name, and this version ignores them.

use std::cmp::Reverse;
use std::hash::Hasher;

use serde::Serialize;

use super::{Id, Portion};
use crate::gpu::Uuid;
use crate::sys::process::ProcessId;
use crate::text;
use crate::units::WHOLE;

/// The folder that holds everything but the lockfiles. Its name is the format's version.
const FORMAT: &str = "v1";
/// The start of a lifeline's temporary name, which it has until it is open.
pub const DRAFT_LIFELINE: &str = "new.";
/// Follows the id in the name of a job's lifeline.
pub const JOB: &str = ".job";
/// Follows the name of a ticket that has no label, for lack of room.
pub const BARE: &str = ".bare";
/// Follows the name of a ticket that stands for parked jobs. Their number comes next.
const PLACEHOLDER: &str = ".parked.";
/// The most jobs that one placeholder stands for.
const MAX_FOR_PLACEHOLDER: usize = 32;
/// The start of the names of a backlog's files.
pub const BACKLOG: &str = "backlog.";

/// The name of the format's folder.
pub fn format(is_simulated: bool) -> String {
    format!("{FORMAT}{}", if is_simulated { "-simulated" } else { "" })
}

pub fn lockfile(gpu: &Uuid) -> String {
    format!("{}.lock", gpu.file_stem())
}

pub fn gpu_of_lockfile(name: &str) -> Option<Uuid> {
    Uuid::from_file_stem(name.strip_suffix(".lock")?).filter(Uuid::is_plausible)
}

/// The lockfile that the runs nested in `parent` use for a GPU.
pub fn nested_lockfile(parent: Id, gpu: &Uuid) -> String {
    format!("{parent}.{}", lockfile(gpu))
}

/// The reservation that a name in `held/` belongs to, if the name ends in `.lock`.
pub fn reservation_of_lock_name(name: &str) -> Option<Id> {
    Id::from_name(name.strip_suffix(".lock")?.split('.').next()?)
}

/// The lifeline of a running `extend`. It ends in `.lock` like a nested lockfile, so that every version removes it once
/// the job has gone.
pub fn extension(id: Id, tag: Id) -> String {
    format!("{id}.extend.{tag}.lock")
}

pub fn is_extension(name: &str, id: Id) -> bool {
    name.starts_with(&format!("{id}.extend."))
}

/// A job's marks. The name ends in `.lock` for the same reason as that of an `extension`.
pub fn marks(id: Id, tag: Option<Id>) -> String {
    format!("{id}.marks{}.lock", tag_field(tag))
}

/// The field that is added to a name which someone else has taken.
pub fn tag_field(tag: Option<Id>) -> String {
    tag.map(|tag| format!(".{tag}")).unwrap_or_default()
}

/// The two names of a job's lifeline.
pub struct JobLifelineNames {
    /// This name is removed once the reservation takes no more nested runs.
    pub open: String,
    /// This name stays until the release.
    pub closed: String,
}

impl JobLifelineNames {
    pub fn new(id: Id, tag: Option<Id>) -> JobLifelineNames {
        let open = format!("{id}{JOB}{}", tag_field(tag));
        let closed = format!("{open}.closed");
        JobLifelineNames { open, closed }
    }

    pub fn both(&self) -> [&String; 2] {
        [&self.open, &self.closed]
    }
}

pub fn reservation_label(id: Id) -> String {
    format!("{id}.held")
}

pub fn ticket_label(id: Id) -> String {
    format!("{id}.wait")
}

/// A ticket's label while it is being written.
pub fn draft_label(id: Id) -> String {
    format!("{id}.next")
}

/// The new name for something that had taken a label's name, and could not be removed.
pub fn stray(tag: Id) -> String {
    format!("stray.{tag}")
}

/// The cached links between these GPUs. The `.2` is the version of the contents.
///
/// Under cgroups each job sees other GPUs, so each set of GPUs has its own file.
pub fn links(gpus: &[Uuid]) -> String {
    format!("links.{:x}.2", fingerprint(&gpus))
}

/// A submitted job's lifeline. Its tag has a word before it, because 0.2 would read a second field as a status.
pub fn submission(id: Id, tag: Option<Id>) -> String {
    tag.map_or(id.to_string(), |tag| format!("{id}.again.{tag}"))
}

/// The id in the name of a submitted job's lifeline, and the status that 0.2 adds when the job has failed.
pub fn parse_submission(name: &str) -> Option<(Id, Option<u8>)> {
    let mut fields = name.split('.');
    let id = Id::from_name(fields.next()?)?;
    let status = fields.next().filter(|field| *field != "again").map(str::parse).transpose().ok()?;
    Some((id, status))
}

/// How the name of a link to a place with this user's records starts. With None, any user's.
pub fn records_link(user: Option<u32>) -> String {
    user.map_or("records.".to_owned(), |user| format!("records.{user}."))
}

/// The file whose time is when this user was last given GPUs.
pub fn served(user: u32) -> String {
    format!("served.{user}")
}

/// The file that lists the turns which this user's `--next` jobs have left to the user's others.
pub fn turns(user: u32) -> String {
    format!("turns.{user}")
}

/// A backlog's lifeline, among the tickets. Its list, among the labels, has the same name.
pub fn backlog(tag: Id) -> String {
    format!("{BACKLOG}{tag}")
}

/// One GPU of a hold that has expired, and the process that it was for.
pub struct ExpiredName {
    pub id: Id,
    pub process: ProcessId,
    pub gpu: Uuid,
}

impl ExpiredName {
    pub fn text(&self) -> String {
        format!("expired.{}.{}.{}.{}", self.id, self.process.pid, self.process.started, self.gpu.file_stem())
    }

    pub fn parse(name: &str) -> Option<ExpiredName> {
        let ["expired", id, pid, started, gpu] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        let process = ProcessId { pid: pid.parse().ok()?, started: started.parse().ok()? };
        Some(ExpiredName { id: Id::from_name(id)?, process, gpu: Uuid::from_file_stem(gpu)? })
    }
}

/// What a claim's name says.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimName {
    /// Outermost first.
    pub ancestors: Vec<Id>,
    pub id: Id,
    pub portion: Portion,
    pub gpu: Uuid,
    /// Set only if someone else had taken one of the reservation's names.
    pub tag: Option<Id>,
}

impl ClaimName {
    pub fn text(&self) -> String {
        let lineage = text::join(self.ancestors.iter().chain([&self.id]), "-");
        let kind = if self.portion.shared { 's' } else { 'x' };
        format!("{lineage}.{kind}{}.{}{}", self.portion.parts, self.gpu.file_stem(), tag_field(self.tag))
    }

    /// None if the name is not a claim.
    pub fn parse(name: &str) -> Option<ClaimName> {
        if name.starts_with(DRAFT_LIFELINE) || name.ends_with(".lock") {
            return None;
        }
        ClaimName::parse_known(name).or_else(|| ClaimName::parse_unknown(name))
    }

    fn parse_known(name: &str) -> Option<ClaimName> {
        let mut fields = name.split('.');
        let mut ancestors: Vec<_> = fields.next()?.split('-').map(Id::from_name).collect::<Option<_>>()?;
        let id = ancestors.pop()?;
        let portion = fields.next()?;
        let parts = portion.strip_prefix(['s', 'x'])?.parse().ok().filter(|parts| (1..=WHOLE).contains(parts))?;
        let portion = Portion { parts, shared: portion.starts_with('s') };
        let gpu = Uuid::from_file_stem(fields.next()?)?;
        let extra_field = fields.next();
        // With more fields, the third one is taken for the GPU only if it looks like a UUID.
        if extra_field.is_some() && !gpu.is_plausible() {
            return None;
        }
        Some(ClaimName { ancestors, id, portion, gpu, tag: extra_field.and_then(Id::from_name) })
    }

    /// A name that is not understood, but has a GPU in it, claims the whole of that GPU.
    fn parse_unknown(name: &str) -> Option<ClaimName> {
        let gpu = name.split('.').filter_map(Uuid::from_file_stem).find(Uuid::is_plausible)?;
        let id = name.split('.').next()?.rsplit('-').find_map(Id::from_name);
        let id = id.unwrap_or_else(|| Id::from_bits(fingerprint(&name)));
        let portion = Portion { parts: WHOLE, shared: false };
        Some(ClaimName { ancestors: Vec::new(), id, portion, gpu, tag: None })
    }
}

/// A place in the queue: what a ticket's name says. Places sort by priority and then by arrival.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub priority: Reverse<i32>,
    /// Nanoseconds of uptime.
    pub arrival: u64,
    pub id: Id,
    /// The reservation that the waiter is nested in. Each reservation has its own queue for nested waiters.
    pub parent: Option<Id>,
    /// A hash of the request. It is equal for two waiters of one user that want the same.
    pub shape: u64,
    /// Any further fields, with their dots.
    pub rest: String,
}

/// The first 24 bits of a shape. The other 40 are a hash of the request.
pub(super) const SHAPE_PREFIX: u64 = 0x91_a2_00;

impl Place {
    pub fn shape_of(want: &impl Serialize) -> u64 {
        SHAPE_PREFIX << 40 | fingerprint(want) >> 24
    }

    /// Whether the waiter cannot write its label. Others then cannot plan for it, so it has to plan for itself.
    pub fn is_bare(&self) -> bool {
        self.rest.starts_with(BARE)
    }

    /// Whether the ticket is a backlog's, and stands for its jobs of one class.
    pub fn is_placeholder(&self) -> bool {
        self.rest.starts_with(PLACEHOLDER)
    }

    /// The same place, for a placeholder of so many jobs.
    pub fn standing_for(self, jobs: usize) -> Place {
        Place { rest: format!("{PLACEHOLDER}{}", jobs.min(MAX_FOR_PLACEHOLDER)), ..self }
    }

    /// How many waiters the ticket counts as.
    pub fn waiters(&self) -> usize {
        let count = self.rest.strip_prefix(PLACEHOLDER).and_then(|rest| rest.split('.').next()?.parse().ok());
        count.unwrap_or(1).clamp(1, MAX_FOR_PLACEHOLDER)
    }

    pub(super) fn text(&self) -> String {
        let parent = self.parent.map_or("top".to_owned(), String::from);
        format!("{}.{:x}.{}.{parent}.{:x}{}", self.priority.0, self.arrival, self.id, self.shape, self.rest)
    }

    pub(super) fn parse(name: &str) -> Option<Place> {
        let mut fields = name.splitn(6, '.');
        Some(Place {
            priority: Reverse(fields.next()?.parse().ok()?),
            arrival: u64::from_str_radix(fields.next()?, 16).ok()?,
            id: Id::from_name(fields.next()?)?,
            parent: match fields.next()? {
                "top" => None,
                id => Some(Id::from_name(id)?),
            },
            shape: u64::from_str_radix(fields.next()?, 16).ok()?,
            rest: fields.next().map(|rest| format!(".{rest}")).unwrap_or_default(),
        })
    }
}

/// FNV-1a of a value's JSON, which is the same from every compiler and on every machine.
pub fn fingerprint(value: &impl Serialize) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(&serde_json::to_vec(value).unwrap_or_default());
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ids() -> impl Strategy<Value = Id> {
        any::<u64>().prop_map(Id::from_bits)
    }

    fn claims() -> impl Strategy<Value = ClaimName> {
        let gpu = "(GPU-|MIG-|)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|MIG-GPU-[0-9a-f]{8}/[0-9]/[0-9]";
        (prop::collection::vec(ids(), 0..3), ids(), 1..=WHOLE, any::<bool>(), gpu, prop::option::of(ids())).prop_map(
            |(ancestors, id, parts, shared, gpu, tag)| ClaimName {
                ancestors,
                id,
                portion: Portion { parts, shared },
                gpu: gpu.try_into().unwrap(),
                tag,
            },
        )
    }

    #[test]
    fn fingerprints_never_change() {
        // FNV-1a's published value for the byte `0`, which is this number's JSON.
        assert_eq!(fingerprint(&0), 0xaf63_ad4c_8601_9caf);
    }

    #[test]
    fn other_names_are_no_claims() {
        for name in ["0123456789ab.job", "0123456789ab.GPU-1.lock", "new.0123456789ab.x1.GPU-1", "notes.txt", ""] {
            assert_eq!(ClaimName::parse(name), None, "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn a_claim_reads_back_with_or_without_later_fields(claim in claims(), later in r"(\.[a-k0-9]{0,5}){0,2}") {
            prop_assert_eq!(ClaimName::parse(&(claim.text() + &later)), Some(claim));
        }

        #[test]
        fn a_claim_that_is_not_understood_takes_the_whole_gpu(
            claim in claims(),
            fields in r"[0-9a-f]{12}\.([a-r][0-9]{0,3}|s0|x[1-9][0-9]{10,22}|é)|[g-m]{0,3}\.s5",
        ) {
            let parsed = ClaimName::parse(&format!("{fields}.{}", claim.gpu.file_stem())).unwrap();
            prop_assert_eq!((parsed.portion, parsed.gpu), (Portion { parts: WHOLE, shared: false }, claim.gpu));
        }

        #[test]
        fn a_place_reads_back(
            (priority, arrival, shape) in any::<(i32, u64, u64)>(),
            (id, parent, rest) in (ids(), prop::option::of(ids()), r"(\.[a-z0-9]{0,5}){0,2}"),
        ) {
            let place = Place { priority: Reverse(priority), arrival, id, parent, shape, rest };
            prop_assert_eq!(Place::parse(&place.text()), Some(place));
        }

        #[test]
        fn a_fuzzed_name_is_ignored_or_sound(name in r"(([0-9a-f]{12}-?|-?[0-9]{0,11}|[sx]|top|GPU-|\PC){0,3}\.?){0,6}") {
            prop_assert!(ClaimName::parse(&name).is_none_or(|claim| (1..=WHOLE).contains(&claim.portion.parts)));
            prop_assert!(Place::parse(&name).is_none_or(|place| name.contains(&place.id.to_string())));
        }
    }
}
