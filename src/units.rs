//! Durations, sizes and shares, as people type and read them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use jiff::Timestamp;

pub const MIB: u64 = 1 << 20;
/// The number of parts in a whole GPU. Shares are whole numbers of parts, so that their sums are exact.
pub const WHOLE: u64 = 1_000_000_000;
const SMALLEST_SHARE: u64 = WHOLE / 1000;
/// The longest duration that gpulock accepts.
pub const LONGEST: Duration = Duration::from_secs(3650 * 86400);

/// Parses a duration. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration> {
    // In lower case, because humantime reads `M` as months.
    let text = text.trim().to_lowercase();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if may_overflow(&text) => None,
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    let parsed = parsed.context("not a duration; write one like 90, 0.5, 500ms, 10m, 1h30m or 7d")?;
    ensure!(parsed <= LONGEST, "too long; the most is 3650d");
    Ok(parsed)
}

/// humantime panics on a sum that overflows. That takes numbers far longer than people write, so we refuse them.
fn may_overflow(duration: &str) -> bool {
    duration.len() > 40 || duration.split(|c: char| !c.is_ascii_digit() && c != ' ').any(|digits| digits.len() > 12)
}

/// Parses a duration that is a limit. Zero is refused, because it would mean "end at once".
pub fn limit(text: &str) -> Result<Duration> {
    let parsed = duration(text)?;
    ensure!(!parsed.is_zero(), "must be more than 0; write one like 90, 10m or 2h");
    Ok(parsed)
}

/// Parses a size into bytes. A unit is required, because a bare `80` is never meant as 80 bytes.
pub fn size(text: &str) -> Result<u64> {
    let text = text.trim();
    let has_unit = text.ends_with(char::is_alphabetic) || text == "0";
    let parsed = text.parse::<ByteSize>().ok().filter(|_| has_unit);
    Ok(parsed.context("not a size; write one with its unit, like 500M, 10G or 10GiB")?.as_u64())
}

/// How much of a GPU a request asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    /// Out of [`WHOLE`].
    Parts(u64),
    Bytes(u64),
}

impl Share {
    pub fn parse(text: &str) -> Result<Share> {
        let text = text.trim();
        let number = |text: &str| text.trim().parse::<f64>().ok();
        let ratio = match (text.split_once('/'), text.strip_suffix('%')) {
            (Some((top, bottom)), _) => number(top).zip(number(bottom)),
            (_, Some(percent)) => number(percent).zip(Some(100.0)),
            _ => number(text).zip(Some(1.0)),
        };
        match (ratio, size(text)) {
            (Some((top, bottom)), _) => {
                // Rounded down, so that three thirds fit. Adding 1e-4 undoes the error of binary fractions.
                let parts = (top * WHOLE as f64 / bottom + 1e-4) as u64;
                ensure!(
                    (SMALLEST_SHARE..=WHOLE).contains(&parts),
                    "a share is from 0.001 to 1 of a GPU; write one like 0.25, 1/3, 25% or 10G"
                );
                Ok(Share::Parts(parts))
            }
            (None, Ok(bytes)) if bytes > 0 => Ok(Share::Bytes(bytes)),
            _ => bail!("not a share; write one like 0.25, 1/3, 25% or 10G"),
        }
    }

    /// The share in parts of a GPU that has this much memory. None for a size, if the card reports no memory.
    pub fn parts_of(self, memory: Option<u64>) -> Option<u64> {
        match self {
            Share::Parts(parts) => Some(parts),
            Share::Bytes(bytes) => {
                let parts = (u128::from(bytes) * u128::from(WHOLE)).checked_div(memory?.into())?;
                Some(u64::try_from(parts).unwrap_or(u64::MAX).max(SMALLEST_SHARE))
            }
        }
    }
}

/// Parts as a fraction of a whole GPU.
pub fn fraction(parts: u64) -> f64 {
    parts as f64 / WHOLE as f64
}

pub fn show_share(fraction: f64) -> String {
    format!("{}%", (fraction * 1000.0).round() / 10.0)
}

/// The time from one moment to another, or zero if it is negative.
pub fn time_between(from: Timestamp, to: Timestamp) -> Duration {
    to.duration_since(from).try_into().unwrap_or_default()
}

/// A duration rounded down, in two units at most: `45s`, `3m`, `2h14m`, `3d4h`.
pub fn show_duration(duration: Duration) -> String {
    match duration.as_secs() {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m", s / 60),
        s @ ..86400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{}h", s / 86400, s / 3600 % 24),
    }
}

/// A duration to the millisecond, in a form that can be typed in again: `32d`, `1h30m`. It is for showing a setting.
pub fn show_exact_duration(duration: Duration) -> String {
    let mut left = duration.as_millis();
    let mut shown = String::new();
    for (unit, millis) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
        if left >= millis {
            shown += &format!("{}{unit}", left / millis);
            left %= millis;
        }
    }
    if shown.is_empty() { "0s".to_owned() } else { shown }
}

/// The settings of every property test: the same cases each time. `PROPTEST_CASES` asks for more.
#[cfg(test)]
pub fn proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations() {
        let cases = [("90", 90_000), ("0.5", 500), ("500ms", 500), (" 10M\r", 600_000), ("1h 30m", 5_400_000)];
        for (text, millis) in cases.into_iter().chain([
            ("1.5h", 5_400_000),
            ("7D", 604_800_000),
            ("31536000000ms", 31_536_000_000),
            ("0", 0),
        ]) {
            assert_eq!(duration(text).unwrap().as_millis(), millis, "{text:?}");
        }
        for text in ["", "soon", "-1", "nan", "inf", "1e30", "3651d", "1h30", "1:30", "18446744073709551615s1000ms"] {
            assert!(duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_set_duration_is_shown_in_days_at_most_and_reads_back() {
        for text in ["32d", "3650d", "1d12h", "1h30m", "1s200ms", "399d23h59m59s", "0s"] {
            assert_eq!(show_exact_duration(duration(text).unwrap()), text);
        }
    }

    #[test]
    fn sizes() {
        let cases = [("500M", 500_000_000), ("10g", 10_000_000_000), (" 1.5 GB\r", 1_500_000_000), ("10gib", 10 << 30)];
        for (text, bytes) in cases {
            assert_eq!(size(text).unwrap(), bytes, "{text:?}");
        }
        for text in ["", "80", "G", "-1G", "nan", "inf", "1,5G", "10 gigs"] {
            assert!(size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn shares() {
        let cases = [("0.25", 250_000_000), ("1 / 3", 333_333_333), (" 7 %", 70_000_000), ("0.29", 290_000_000)];
        for (text, parts) in cases {
            assert_eq!(Share::parse(text).unwrap(), Share::Parts(parts), "{text:?}");
        }
        assert_eq!(Share::parse("10G").unwrap().parts_of(Some(40_000_000_000)), Some(WHOLE / 4));
        assert_eq!(Share::parse("10G").unwrap().parts_of(None), None);
        for text in ["", "0", "1.5", "-0.5", "nan", "inf", "1/0", "0/0", "101%", "0G", "0.0001", "half"] {
            assert!(Share::parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn n_nths_fit_and_one_more_does_not() {
        for n in 1..=1000 {
            let parts = Share::parse(&format!("1/{n}")).unwrap().parts_of(None).unwrap();
            assert!(parts * n <= WHOLE && parts * (n + 1) > WHOLE, "1/{n}");
        }
    }

    proptest! {
        #![proptest_config(proptest_config())]

        #[test]
        fn fuzzed_amounts_are_refused_or_in_range(
            text in r"([0-9]{0,22}[./%e +-]{0,2}(ns|ms|s|m|h|d|y|G|EiB|µ|inf)?){1,3}|\PC{0,12}",
            memory in any::<Option<u64>>(),
        ) {
            prop_assert!(duration(&text).ok().is_none_or(|parsed| parsed <= LONGEST));
            prop_assert!(size(&text).is_err() || text.contains(|c: char| c.is_ascii_digit()));
            let parts = Share::parse(&text).ok().and_then(|share| share.parts_of(memory));
            prop_assert!(parts.is_none_or(|parts| parts >= SMALLEST_SHARE));
        }
    }
}
