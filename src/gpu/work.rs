//! Reads how much a GPU has worked since the last reading. This runs only in the driver's helper.
//!
//! The present rate covers only the last 1/6 to 1 s. So the driver's own samples are read too, or a burst would be
//! missed. On an idle card there may be no samples, so the present rate is needed as well.

use std::time::{Duration, SystemTime};

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;

use super::Work;
use crate::sys;

/// The shortest and the longest time that one sample covers, in microseconds.
const SAMPLE_PERIODS: (u64, u64) = (1_000_000 / 6, 1_000_000);
/// The driver may work out a sample's time anew for each answer. Two that differ by so many microseconds are the same.
const JITTER: u64 = 10_000;
/// The time of day may drift from the uptime by this much between two readings.
const CLOCK_SLACK: Duration = Duration::from_millis(200);

const ENGINES: [Sampling; 3] = [Sampling::GpuUtilization, Sampling::EncoderUtilization, Sampling::DecoderUtilization];

/// What one reading of a GPU must know of the one before.
#[derive(Default)]
pub struct WorkReader {
    /// When that was, as uptime and as a time of day.
    last: Option<(Duration, SystemTime)>,
    engines: [EngineSamples; ENGINES.len()],
}

/// The driver's samples of one engine, at the last reading.
///
/// We always ask for all of them. Asking only for later ones would miss work after the driver's clock was set back.
#[derive(Default)]
struct EngineSamples {
    known: Vec<Sample>,
    has_worked: bool,
    has_had_any: bool,
}

impl EngineSamples {
    /// Returns those of the driver's samples that are new. `rate` is the engine's present one.
    fn take_new(&mut self, all: Vec<Sample>, rate: f64) -> Vec<Sample> {
        self.has_worked |= rate > 0.0;
        self.has_had_any |= !all.is_empty();
        let is_known = |sample: &Sample| {
            self.known.iter().any(|known| known.percent == sample.percent && known.time.abs_diff(sample.time) <= JITTER)
        };
        let new = all.iter().copied().filter(|sample| !is_known(sample)).collect();
        self.known = all;
        new
    }

    /// Whether the driver has never given a sample, though the engine has worked. Then having none proves nothing.
    fn are_missing(&self) -> bool {
        self.has_worked && !self.has_had_any
    }
}

/// One of the driver's samples. The time is in microseconds.
#[derive(Clone, Copy)]
struct Sample {
    time: u64,
    percent: f64,
}

impl WorkReader {
    pub fn read(&mut self, device: &Device) -> Work {
        let now = (sys::uptime(), SystemTime::now());
        let span = self.last.replace(now).and_then(|last| unbroken_span(last, now));
        let mut work = Work { utilization: None, was_idle: true, is_complete: true, follows_last: span.is_some() };
        for (engine, seen) in ENGINES.into_iter().zip(&mut self.engines) {
            let rate = match present_rate(device, engine) {
                Ok(rate) => f64::from(rate),
                // Many cards have no encoder.
                Err(NvmlError::NotSupported) if engine != Sampling::GpuUtilization => continue,
                Err(_) => {
                    work.is_complete = false;
                    continue;
                }
            };
            let samples = all_samples(device, engine).map(|all| seen.take_new(all, rate));
            work.is_complete &= samples.is_some() && !seen.are_missing();
            let samples = samples.unwrap_or_default();
            work.was_idle &= rate == 0.0 && samples.iter().all(|sample| sample.percent == 0.0);
            // With no span, the samples may be those of an earlier job.
            let mean = span.map_or(rate, |span| mean_over(span, &samples, rate)).clamp(0.0, 100.0);
            if engine == Sampling::GpuUtilization || work.utilization.is_some_and(|busiest| mean > busiest) {
                work.utilization = Some(mean);
            }
        }
        work.was_idle &= work.is_complete;
        work
    }
}

/// The time between two readings. None if the host was suspended or its clock was set, which part the two clocks.
fn unbroken_span(from: (Duration, SystemTime), to: (Duration, SystemTime)) -> Option<Duration> {
    let span = to.0.saturating_sub(from.0);
    (to.1.duration_since(from.1).ok()?.abs_diff(span) <= CLOCK_SLACK).then_some(span)
}

fn present_rate(device: &Device, engine: Sampling) -> Result<u32, NvmlError> {
    Ok(match engine {
        Sampling::EncoderUtilization => device.encoder_utilization()?.utilization,
        Sampling::DecoderUtilization => device.decoder_utilization()?.utilization,
        _ => device.utilization_rates()?.gpu,
    })
}

/// The samples that the driver has, oldest first. None if it keeps none, or fails.
fn all_samples(device: &Device, engine: Sampling) -> Option<Vec<Sample>> {
    let given = match device.samples(engine, None) {
        Err(NvmlError::NotFound) => Vec::new(),
        given => given.ok()?,
    };
    let percent = |value| match value {
        SampleValue::U32(percent) => Some(f64::from(percent)),
        _ => None,
    };
    let samples = given.into_iter().map(|it| Some(Sample { time: it.timestamp, percent: percent(it.value)? }));
    let mut samples: Vec<_> = samples.collect::<Option<_>>()?;
    samples.sort_by_key(|sample| sample.time);
    Some(samples)
}

/// The mean utilisation over a span. The present rate stands for whatever time the samples do not cover.
fn mean_over(span: Duration, samples: &[Sample], present: f64) -> f64 {
    if samples.is_empty() {
        return present;
    }
    let (shortest, longest) = SAMPLE_PERIODS;
    let mut gaps: Vec<_> = samples.windows(2).map(|pair| pair[1].time - pair[0].time).collect();
    gaps.sort_unstable();
    let period = gaps.get(gaps.len() / 2).copied().filter(|gap| *gap <= longest).unwrap_or(shortest);
    let count = samples.len() as f64;
    let covered = (count * period as f64 / span.as_micros().max(1) as f64).min(1.0);
    let sampled = samples.iter().map(|sample| sample.percent).sum::<f64>() / count;
    sampled * covered + present * (1.0 - covered)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPAN: Duration = Duration::from_secs(5);

    fn five_a_second(percents: impl IntoIterator<Item = f64>) -> Vec<Sample> {
        (0..).zip(percents).map(|(at, percent)| Sample { time: at * 200_000, percent }).collect()
    }

    #[test]
    fn samples_that_cover_the_span_decide_the_mean() {
        let samples = five_a_second([[100.0; 5], [0.0; 5], [0.0; 5], [0.0; 5], [0.0; 5]].concat());
        assert_eq!(mean_over(SPAN, &samples, 100.0), 20.0);
    }

    #[test]
    fn a_burst_counts_for_its_own_length_if_the_samples_run_dry() {
        assert_eq!(mean_over(SPAN, &five_a_second([100.0; 5]), 0.0), 20.0);
        assert_eq!(mean_over(SPAN, &[], 35.0), 35.0);
    }

    #[test]
    fn a_sample_is_new_once_whichever_way_the_clock_has_gone() {
        let sample = |time| Sample { time, percent: 60.0 };
        let mut seen = EngineSamples::default();
        let mut new_times = |times: &[u64]| {
            let new = seen.take_new(times.iter().copied().map(sample).collect(), 0.0);
            new.iter().map(|sample| sample.time).collect::<Vec<_>>()
        };
        assert_eq!(new_times(&[9_000_000]), [9_000_000]);
        assert_eq!(new_times(&[1_000_000, 9_000_003]), [1_000_000]);
        assert!(new_times(&[1_000_000, 9_000_000]).is_empty());
    }

    #[test]
    fn a_suspend_or_a_step_of_the_clock_breaks_the_span() {
        let (uptime, time) = (Duration::from_secs(100), SystemTime::now());
        let span_until = |later| unbroken_span((uptime, time), (uptime + SPAN, later));
        assert_eq!(span_until(time + SPAN), Some(SPAN));
        for later in [time + SPAN * 2, time + SPAN / 2, time - SPAN] {
            assert_eq!(span_until(later), None);
        }
    }
}
