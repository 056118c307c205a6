//! How much of a GPU a claim takes.

use crate::units::WHOLE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portion {
    /// Billionths of the GPU.
    pub parts: u64,
    /// False if the claim takes all there is: the whole GPU, or all of its parent's share.
    pub shared: bool,
}

impl Portion {
    /// The fraction of a GPU to show for these portions. None if they are all whole GPUs.
    ///
    /// One amount of memory is a different fraction on each GPU model. The smallest fraction is safe on all of them.
    pub fn share(portions: impl IntoIterator<Item = Portion>) -> Option<f64> {
        let partial = portions.into_iter().filter(|portion| portion.shared || portion.parts < WHOLE);
        partial.map(|portion| portion.parts).min().map(crate::units::fraction)
    }
}
