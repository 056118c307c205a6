//! `gpulock book`: sets GPUs aside for one user, if they are sure to be free by then.
//!
//! It takes no lock. It writes the booking, looks again, and withdraws if anything has come in the way. So of two
//! rivals, at least one sees the other. A rival is another booking, a job that starts, or an extension.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::shared::set_aside::{self, describe_booking, describe_job, describe_times};
use crate::booking::{Booking, BookingFolder, Calendar};
use crate::cli::BookArgs;
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::gpu::{Driver, Gpu, Link, Uuid, mask};
use crate::ledger::{Id, Ledger, Reservation};
use crate::plan::planner::{self, Choice};
use crate::reserve::Pool;
use crate::units::WHOLE;
use crate::{sys, text};

const MAX_TRIES: u32 = 20;
/// How many GPUs a refusal explains.
const MAX_EXPLAINED: usize = 16;

pub fn book(config: &Config, args: &BookArgs) -> Result<()> {
    let folder = BookingFolder::existing(config)?;
    text::check_can_print()?;
    let mut driver = config.driver();
    let mut inventory = driver.inventory(&mut || Ok(()))?;
    inventory.exclude(&config.exclude);
    let request = args.request();
    let pool = Pool::resolve(&request, &inventory, mask::inherited().as_deref(), None)?;
    let gpus = pool.uuids();
    let is_in_order = !request.devices.is_empty();
    let links = if is_in_order || pool.count == gpus.len() || config.source.is_simulated() {
        Vec::new()
    } else {
        let ledger = Ledger::open(config.lock_folder())?;
        ledger.links(&Gpu::cards(&inventory.gpus), || driver.links()).among(&gpus.iter().collect::<Vec<_>>())
    };

    let from = args.common.from.unwrap_or_else(Timestamp::now);
    let mut booking = Booking::new(from, Some(args.length), args.common.note.clone())?;
    // The bounds depend only on how many GPUs it has.
    booking.gpus = gpus[..pool.count].to_vec();
    let mut setback = String::new();
    for tries in 1..=MAX_TRIES {
        // Jobs find a new booking by its file's name.
        booking.id = Id::new()?;
        let mut outlook = Outlook::read(config, &booking)?;
        outlook.calendar.check_bounds(config, &booking, Timestamp::now())?;
        outlook.add_outside_use(config, &mut driver, &gpus)?;
        booking.gpus = outlook.choose(&booking, &pool, is_in_order, &links)?;

        folder.publish(&booking)?;
        let confirmed = confirm(config, &folder, &booking);
        if !matches!(confirmed, Ok(None)) {
            folder.remove(booking.id)?;
        }
        outlook.ledger.ring_host_queue();
        let Some(why) = confirmed? else {
            announce(config, &booking, &outlook, &inventory.gpus);
            return Ok(());
        };
        setback = why;
        std::thread::sleep(Id::new()?.jitter() * tries);
    }
    bail!(Stop::With(exit::NO_GPU, format!("cannot book now: {setback}\nTry again.")))
}

/// What could be in a booking's way.
struct Outlook {
    ledger: Ledger,
    calendar: Calendar,
    jobs: Vec<Reservation>,
    outside_use: BTreeMap<Uuid, String>,
}

impl Outlook {
    fn read(config: &Config, booking: &Booking) -> Result<Outlook> {
        let calendar = Calendar::read_with_last(config, Some(booking.id))?;
        // Opened each time, because the first job may only now make the lock folder.
        let ledger = Ledger::open(config.lock_folder())?;
        Ok(Outlook { calendar, jobs: read_jobs(&ledger)?, ledger, outside_use: BTreeMap::new() })
    }

    fn add_outside_use(&mut self, config: &Config, driver: &mut Driver, gpus: &[Uuid]) -> Result<()> {
        let unclaimed: Vec<_> = gpus.iter().filter(|gpu| self.jobs_on(gpu).next().is_none()).cloned().collect();
        self.outside_use = set_aside::outside_use(config, &self.ledger, driver, &unclaimed, Some(sys::uid()))?;
        // What looked like outside use may be a job that has started meanwhile.
        if !self.outside_use.is_empty() {
            self.jobs = read_jobs(&self.ledger)?;
        }
        Ok(())
    }

    fn jobs_on(&self, gpu: &Uuid) -> impl Iterator<Item = &Reservation> {
        self.jobs.iter().filter(move |job| job.holder.parent.is_none() && job.holder.claims.contains_key(gpu))
    }

    fn bookings_on(&self, gpu: &Uuid) -> impl Iterator<Item = &Booking> {
        self.calendar.bookings.iter().filter(move |other| other.covers(gpu))
    }

    /// What keeps the booking from this GPU, in words that complete "GPU 0 is …".
    fn obstacle(&self, booking: &Booking, gpu: &Uuid) -> Option<String> {
        if let Some(other) = self.bookings_on(gpu).find(|it| it.id != booking.id && it.overlaps_in_time(booking)) {
            let what = other.user().map_or("drained".to_owned(), |user| format!("booked for {}", sys::user_name(user)));
            return Some(format!("{what} {} (id {}){}", describe_times(other), other.id, other.quoted_note()));
        }
        if self.jobs_on(gpu).next().is_none() {
            return self.outside_use.get(gpu).cloned();
        }
        let job = self.jobs_on(gpu).find(|job| booking.would_be_blocked_by(job))?;
        Some(format!("held by {}", describe_job(job)))
    }

    /// How little the booking wants a GPU that it could have.
    ///
    /// A GPU that the user's own job would still be on comes last, because it adds nothing. Next is one that others
    /// have booked at another time, because jobs there need time limits, and then one whose job would be preempted. One
    /// that the user has booked already comes first, which leaves more to long jobs.
    fn cost(&self, booking: &Booking, gpu: &Uuid) -> u64 {
        let users = || self.bookings_on(gpu).map(Booking::user);
        let has_own_job = self.jobs_on(gpu).any(|job| booking.may_meet(job));
        let has_others_booking = users().any(|user| user != booking.user());
        let has_job_to_end = self.jobs_on(gpu).any(Reservation::is_preemptible);
        let is_new_to_user = !users().any(|user| user == booking.user());
        let worst_first = [has_own_job, has_others_booking, has_job_to_end, is_new_to_user];
        worst_first.into_iter().fold(0, |cost, applies| cost << 1 | u64::from(applies))
    }

    /// The best GPUs that are sure to be free. If there are too few, the error says what is in the way of each other.
    fn choose(&self, booking: &Booking, pool: &Pool, is_in_order: bool, links: &[Vec<Link>]) -> Result<Vec<Uuid>> {
        let mut open = Vec::new();
        let mut obstacles = Vec::new();
        for (at, candidate) in pool.candidates.iter().enumerate() {
            let cost = if is_in_order { 0 } else { self.cost(booking, &candidate.uuid) };
            match self.obstacle(booking, &candidate.uuid) {
                Some(why) => obstacles.push(format!("GPU {} is {why}\n", candidate.gpu.id())),
                None => open.push(Choice { cost, ..Choice::plain(at, WHOLE) }),
            }
        }
        if let Some(chosen) = planner::choose(&open, pool.count, |_| 0, links) {
            return Ok(chosen.iter().map(|choice| pool.candidates[choice.gpu].uuid.clone()).collect());
        }
        obstacles.truncate(MAX_EXPLAINED);
        let sure = match open.len() {
            0 => "none is".to_owned(),
            1 => "only 1 is".to_owned(),
            count => format!("only {count} are"),
        };
        let (wanted, times) = (text::count(pool.count, "GPU"), describe_times(booking));
        let obstacles = obstacles.concat();
        bail!(Stop::With(
            exit::NO_GPU,
            format!(
                "cannot book {wanted} {times}: {sure} sure to be free\n{obstacles}Choose another time, or other GPUs."
            )
        ))
    }
}

/// The jobs with their true limits. An extension counts before the keeper has put it in the label.
fn read_jobs(ledger: &Ledger) -> Result<Vec<Reservation>> {
    let mut jobs = ledger.settled_reservations()?;
    for job in &mut jobs {
        if let (Some(limit), Some(label)) = (ledger.time_limit(job), &mut job.label) {
            label.until_uptime = Some(limit.until);
        }
    }
    Ok(jobs)
}

/// Makes a booking that has just been written final, and prints its id. Or returns why it must be withdrawn.
fn confirm(config: &Config, folder: &BookingFolder, booking: &Booking) -> Result<Option<String>> {
    let setback = what_came_between(config, booking)?;
    if setback.is_none() {
        folder.flush()?;
        text::print(&format!("{}\n", booking.id))?;
    }
    Ok(setback)
}

fn what_came_between(config: &Config, booking: &Booking) -> Result<Option<String>> {
    let ledger = Ledger::open(config.lock_folder())?;
    // Before the limits are read, because an extension that has ended by then shows in them.
    for holder in ledger.holders()?.iter().filter(|holder| holder.owner != booking.owner) {
        if holder.claims.keys().any(|gpu| booking.covers(gpu)) && ledger.is_being_extended(holder, None)? {
            return Ok(Some(format!("job {} is being extended", holder.id)));
        }
    }
    let outlook = Outlook::read(config, booking)?;
    let passed_over = outlook.calendar.passed_over.iter().find(|(key, _)| key.id == booking.id);
    let obstacle = || booking.gpus.iter().find_map(|gpu| outlook.obstacle(booking, gpu));
    Ok(match passed_over {
        Some((_, why)) => Some(format!("the booking would be passed over, because {why}")),
        None => obstacle().map(|why| format!("the GPU is {why}")),
    })
}

fn announce(config: &Config, booking: &Booking, outlook: &Outlook, all: &[Gpu]) {
    if config.flags.quiet {
        return;
    }
    let mut message = format!("booked {}", describe_booking(booking, all));
    if let Some(job) = outlook.jobs.iter().find(|job| booking.covers_job(job) && booking.may_meet(job)) {
        message += &format!("\nYour job {} is there, and may still run then.", job.holder.id);
    }
    if let Some(next) = outlook.calendar.next_after(booking) {
        let next = next.describe(Timestamp::now());
        message += &format!("\nYour jobs there need a --time-limit that ends in time, because a GPU is {next}.");
    }
    text::say(&message);
}
