//! The bookings that count. Each must pass the checks of `book`, against those that were written before it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::Booking;
use super::file::{BookingFolder, is_root};
use crate::config::Config;
use crate::gpu::Uuid;
use crate::ledger::{Id, JobKey};
use crate::units::{self, show_exact_duration};
use crate::{sys, text};

const MAX_PER_USER: usize = 100;
/// How many of the files that are passed over are named.
const MAX_NAMED: usize = 5;
/// A file's time comes from a coarser clock than ours, or from a file server's.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

/// For each GPU, the indices of the bookings that have been admitted so far.
type Taken = BTreeMap<Uuid, Vec<usize>>;

#[derive(Default)]
pub struct Calendar {
    /// In the order in which they begin. None had ended when it was read.
    pub bookings: Vec<Booking>,
    /// The files that do not count, and why.
    pub passed_over: Vec<(JobKey, String)>,
    /// How many bookings each user has.
    counts: BTreeMap<u32, usize>,
    /// The id of every file that was listed.
    listed: Vec<Id>,
}

impl Calendar {
    /// Reads the bookings, and deletes those that have ended, where we are allowed to.
    pub fn read(config: &Config) -> Result<Calendar> {
        Calendar::read_with_last(config, None)
    }

    /// Like `read`, but `last` counts as the newest. Files' times are too coarse to decide a race.
    pub fn read_with_last(config: &Config, last: Option<Id>) -> Result<Calendar> {
        let folder = BookingFolder::of(config);
        let mut calendar = Calendar { listed: folder.ids()?, ..Calendar::default() };
        let mut files = folder.read(&calendar.listed)?;
        files.sort_by_cached_key(|file| (Some(file.key.id) == last, file.changed, file.key.id));
        calendar.bookings.reserve(files.len());
        let mut taken = Taken::new();
        let now = Timestamp::now();
        for file in files {
            if file.contents.as_ref().is_ok_and(|booking| booking.has_ended(now)) {
                if [0, file.key.owner].contains(&sys::uid()) {
                    let _ = std::fs::remove_file(folder.path_of(file.key.id));
                }
                continue;
            }
            let admit = |booking| calendar.admit(config, booking, file.changed, &mut taken);
            if let Err(why) = file.contents.and_then(admit) {
                let why = format!("{why:#}");
                calendar.passed_over.push((file.key, why.lines().next().unwrap_or_default().to_owned()));
            }
        }
        calendar.bookings.sort_by_cached_key(|booking| booking.from);
        Ok(calendar)
    }

    /// A new reading, if files have come or gone since this one.
    pub fn if_changed(&self, config: &Config) -> Result<Option<Calendar>> {
        (BookingFolder::of(config).ids()? != self.listed).then(|| Calendar::read(config)).transpose()
    }

    /// Adds a booking, or fails with why it does not count.
    fn admit(&mut self, config: &Config, booking: Booking, made: Timestamp, taken: &mut Taken) -> Result<()> {
        if !booking.is_drain {
            if !booking.is_owner_unknown {
                self.check_bounds(config, &booking, made.saturating_add(CLOCK_SLACK)?)?;
            }
            let mut others =
                booking.gpus.iter().filter_map(|gpu| taken.get(gpu)).flatten().map(|at| &self.bookings[*at]);
            if let Some(other) = others.find(|other| other.overlaps_in_time(&booking)) {
                bail!("it overlaps booking {}, which is older", other.id);
            }
            for gpu in &booking.gpus {
                taken.entry(gpu.clone()).or_default().push(self.bookings.len());
            }
            *self.counts.entry(booking.owner).or_default() += 1;
        }
        self.bookings.push(booking);
        Ok(())
    }

    /// Fails if the host's rules do not allow this booking beside its user's others. `made` is when it is made.
    pub fn check_bounds(&self, config: &Config, booking: &Booking, made: Timestamp) -> Result<()> {
        let count = self.counts.get(&booking.owner).copied().unwrap_or(0);
        ensure!(count < MAX_PER_USER, "a user may have at most {MAX_PER_USER} bookings\nCancel one first.");
        if booking.owner == 0 {
            return Ok(());
        }
        let ahead = config.rules.book_ahead;
        ensure!(!ahead.is_zero(), "this host's book_ahead is 0, so only root can book\nAsk its administrator.");
        ensure!(
            units::time_between(made, booking.end()) <= ahead,
            "the booking ends further ahead than this host's book_ahead\nLet it end within {} from now.",
            show_exact_duration(ahead)
        );
        let bounds = config.bounds_of(booking.owner);
        if let Some(most) = bounds.max_time_limit {
            ensure!(
                units::time_between(booking.from, booking.end()) <= most,
                "the booking is longer than this host's max_time_limit\nKeep it to {}.",
                show_exact_duration(most)
            );
        }
        if let Some(most) = bounds.max_gpus_per_user {
            let own = self.bookings.iter().filter(|other| other.user() == booking.user());
            let at_once = booking.gpus.len() + most_gpus_during(booking, own);
            ensure!(
                at_once <= most as usize,
                "that books {} at one time, and this host's max_gpus_per_user is {most}\nBook fewer, or another time.",
                text::count(at_once, "GPU")
            );
        }
        Ok(())
    }

    /// The drain or booking that a GPU is under now. A drain comes first.
    pub fn in_force_on(&self, gpu: &Uuid, now: Timestamp) -> Option<&Booking> {
        self.bookings.iter().filter(|it| it.is_in_force(now) && it.covers(gpu)).min_by_key(|it| !it.is_drain)
    }

    pub fn drains_in_force(&self, now: Timestamp) -> impl Iterator<Item = &Booking> {
        self.bookings.iter().filter(move |booking| booking.is_drain && booking.is_in_force(now))
    }

    /// The drain that takes some of a booking's GPUs for some of its time.
    pub fn drain_over(&self, booking: &Booking) -> Option<&Booking> {
        self.bookings.iter().find(|other| other.overrides(booking))
    }

    /// The next drain, or booking of another user, on any of a booking's GPUs. Jobs must end before that.
    pub fn next_after(&self, booking: &Booking) -> Option<&Booking> {
        self.bookings.iter().find(|it| it.user() != booking.user() && it.from > booking.from && it.shares_gpu(booking))
    }

    /// The time until a booking next begins or ends.
    pub fn next_change_in(&self, now: Timestamp) -> Option<Duration> {
        let times = self.bookings.iter().flat_map(|booking| [Some(booking.from), booking.until]).flatten();
        times.filter(|time| *time > now).min().map(|time| units::time_between(now, time))
    }

    /// The id and the owner of every file, whether it counts or not.
    pub fn keys(&self) -> impl Iterator<Item = JobKey> {
        self.bookings.iter().map(Booking::key).chain(self.passed_over.iter().map(|(key, _)| *key))
    }

    /// Names the files that are passed over. Root's and our own come first, because a stranger can make any number.
    ///
    /// It does not advise `cancel`, because such a file may have the id of somebody's job.
    pub fn warning(&self, config: &Config) -> Option<String> {
        let folder = BookingFolder::of(config);
        if self.passed_over.is_empty() {
            return folder.trouble();
        }
        let mut files: Vec<_> = self.passed_over.iter().collect();
        files.sort_by_cached_key(|(key, _)| key.owner != sys::uid() && !is_root(key.owner));
        let name = |(key, why): &&(JobKey, String)| {
            let (path, user) = (folder.path_of(key.id), sys::user_name(key.owner));
            format!("booking {} of {user}, in {}, is passed over: {why}\n", key.id, text::show_path(&path))
        };
        let named: String = files.iter().take(MAX_NAMED).map(name).collect();
        let more = match files.len().saturating_sub(MAX_NAMED) {
            0 => String::new(),
            count => format!("There are {count} more. "),
        };
        Some(format!("{named}{more}Its owner or root can delete such a file with `rm -r`."))
    }
}

/// The most GPUs that the other bookings have at one time, while this one lasts.
fn most_gpus_during<'a>(booking: &Booking, others: impl Iterator<Item = &'a Booking>) -> usize {
    let others: Vec<_> = others.filter(|other| other.overlaps_in_time(booking)).collect();
    let gpus_at = |time: Timestamp| others.iter().filter(|it| it.is_in_force(time)).map(|it| it.gpus.len()).sum();
    // The sum rises only when a booking begins.
    others.iter().map(|other| gpus_at(other.from.max(booking.from))).max().unwrap_or(0)
}
