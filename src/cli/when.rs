//! The time at which a booking begins, as people type it.

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::{DateTime, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use crate::{text, units};

/// A time that passed less than this long ago means now. So `14:00` is now until 14:01.
const JUST_NOW: SignedDuration = SignedDuration::from_mins(1);

pub fn parse(text: &str) -> Result<Timestamp> {
    parse_at(text, &ZonedDateTime::now())
}

fn parse_at(text: &str, now: &ZonedDateTime) -> Result<Timestamp> {
    let text = text::join(text.split_whitespace(), " ").to_uppercase();
    let is_negative = text.starts_with('-');
    let time = if text == "NOW" {
        now.timestamp()
    } else if let Ok(delay) = units::duration(text.trim_start_matches(['+', '-'])) {
        ensure!(!is_negative, "that is in the past; write a time from now, like 2h");
        now.timestamp().checked_add(delay)?
    } else if let Ok(time) = text.replace(" UTC", "Z").replace(" +", "+").replace(" -", "-").parse() {
        time
    } else {
        let local = local_time(&text, now).context(
            "not a time that exists, nor a duration up to 3650d; write one like 2h, 14:00 or \"2026-03-06 14:00\"",
        )?;
        in_zone(local, now.time_zone())?
    };
    ensure!(
        time.duration_until(now.timestamp()) < JUST_NOW,
        "that is in the past, as it is {} now; give a later time",
        now.strftime("%Y-%m-%d %H:%M %Z")
    );
    ensure!(units::time_between(now.timestamp(), time) <= units::LONGEST, "too far ahead; the most is 3650d");
    Ok(time.max(now.timestamp()))
}

/// A date, a date and time, or the next time that the clock shows this.
fn local_time(text: &str, now: &ZonedDateTime) -> Option<DateTime> {
    let time_of_day = |text: &str| ["%H:%M", "%H:%M:%S"].iter().find_map(|format| Time::strptime(format, text).ok());
    if let Some(time) = time_of_day(text) {
        let today = now.date().to_datetime(time);
        return if today.duration_until(now.datetime()) < JUST_NOW { Some(today) } else { today.tomorrow().ok() };
    }
    let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, "0:00"));
    Some(jiff::civil::Date::strptime("%Y-%m-%d", date).ok()?.to_datetime(time_of_day(time)?))
}

fn in_zone(local: DateTime, zone: &TimeZone) -> Result<Timestamp> {
    let shown = local.strftime("%Y-%m-%d %H:%M");
    match zone.to_ambiguous_timestamp(local).offset() {
        AmbiguousOffset::Unambiguous { offset } => offset.to_timestamp(local).ok().context("too far ahead"),
        AmbiguousOffset::Gap { .. } => {
            bail!("daylight saving skips {shown}, as the clocks go forward; give an earlier or a later time")
        }
        AmbiguousOffset::Fold { before, after } => bail!(
            "daylight saving repeats {shown}, as the clocks go back; \
             write \"{shown}{before}\" for the first, or \"{shown}{after}\" for the second"
        ),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// In central Europe, whose clocks change on 29 March and 25 October 2026.
    fn at(now: &str, text: &str) -> Result<String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3")?;
        Ok(parse_at(text, &now.parse::<Timestamp>()?.to_zoned_datetime(zone))?.to_string())
    }

    const NOON: &str = "2026-03-05T11:00:30Z";

    #[test]
    fn times_as_people_type_them() {
        let cases = [
            ("2026-03-05T13:00:30Z", &["2h", " +2H\r", "7200", "1h 60m", "14:00:30"][..]),
            ("2026-03-05T13:00:00Z", &["14:00", "2026-03-05  14:00 ", "2026-3-5t14:00", "2026-03-05 13:00z"]),
            ("2026-03-06T08:00:00Z", &["9:00", "09:00", "2026-03-06 9:00", "2026-03-06T09:00:00+01:00"]),
            ("2026-03-06T08:00:00Z", &["2026-03-06 08:00 utc", "2026-03-06 10:00 +0200", "2026-03-06 03:00 -05:00"]),
            ("2026-03-05T23:00:00Z", &["2026-03-06", "0:00"]),
            (NOON, &["now", "0", "12:00", "2026-03-05 12:00"]),
        ];
        for (expected, texts) in cases {
            for text in texts {
                assert_eq!(at(NOON, text).unwrap(), expected, "{text:?}");
            }
        }
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let cases = [
            ("in the past", &["-2h", "2026-03-05 11:59", "2020-01-01", "26-03-06 14:00"][..]),
            ("not a time", &["", "soon", "25:00", "2026-02-30 10:00", "2pm", "3651d", "14:00 UTC"]),
            ("too far ahead", &["2050-01-01", "9999-12-31 23:59"]),
            ("skips 2026-03-29 02:30", &["2026-03-29 02:30"]),
            ("repeats 2026-10-25 02:30", &["2026-10-25 02:30"]),
        ];
        for (cause, texts) in cases {
            for text in texts {
                let error = at(NOON, text).unwrap_err().to_string();
                assert!(error.contains(cause), "{text:?}: {error}");
            }
        }
    }

    #[test]
    fn a_time_of_day_follows_a_change_of_the_clocks() {
        assert_eq!(at("2026-03-28T20:00:00Z", "9:00").unwrap(), "2026-03-29T07:00:00Z");
        assert!(at("2026-03-28T20:00:00Z", "2:30").unwrap_err().to_string().contains("skips"));
    }

    #[test]
    fn both_forms_that_are_advised_for_a_repeated_time_work() {
        let error = at(NOON, "2026-10-25 02:30").unwrap_err().to_string();
        let advised: Vec<_> = error.split('"').skip(1).step_by(2).map(|text| at(NOON, text).unwrap()).collect();
        assert_eq!(advised, ["2026-10-25T00:30:00Z", "2026-10-25T01:30:00Z"]);
    }

    proptest! {
        #![proptest_config(units::proptest_config())]

        #[test]
        fn fuzzed_times_are_refused_or_not_past(text in r"[+-]?([0-9]{0,5}[-: TZ+hd.]){1,7}[0-9]{0,2}|\PC{0,12}") {
            let time = |text: &str| text.parse::<Timestamp>().unwrap();
            prop_assert!(at(NOON, &text).ok().is_none_or(|parsed| time(&parsed) >= time(NOON)));
        }
    }
}
