//! How much of a GPU a claim takes.

use crate::units::WHOLE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portion {
    pub parts: u64,
    /// False if it takes all there is: the GPU, or all of its parent's share.
    pub shared: bool,
}

impl Portion {
    /// The fraction to report. A size is a different part of each model; the smallest is safe on all.
    pub fn share(portions: impl IntoIterator<Item = Portion>) -> Option<f64> {
        let partial = portions.into_iter().filter(|portion| portion.shared || portion.parts < WHOLE);
        partial.map(|portion| portion.parts).min().map(crate::units::fraction)
    }
}
