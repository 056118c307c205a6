//! What the stand-in driver shows. tests/standin/driver.c gives the file's format.

// NVML's codes.
pub const NO_PERMISSION: i32 = 4;
pub const NOT_LOADED: i32 = 9;
pub const GPU_LOST: i32 = 15;
pub const VERSION_MISMATCH: i32 = 18;
pub const UNKNOWN_ERROR: i32 = 999;
pub const PROHIBITED: i32 = 2;
pub const EXCLUSIVE_PROCESS: i32 = 3;

// The lists that a process can be in.
pub const COMPUTE: &str = "C";
pub const DESKTOP: &str = "CG";
pub const GRAPHICS: &str = "G";
pub const MPS_CLIENT: &str = "M";

#[derive(Clone)]
pub struct Card {
    pub name: &'static [u8],
    /// None if the card does not report its memory.
    pub total_mib: Option<i32>,
    /// In use by no listed process.
    pub unowned_mib: i32,
    pub error: i32,
    pub cuda_error: i32,
    pub mode: i32,
    pub has_minor: bool,
    /// False on Jetson, whose UUID lacks its `GPU-`.
    pub has_prefix: bool,
    pub numa: i32,
    pub mig: bool,
    /// For a MIG slice, its card's row.
    pub parent: Option<i32>,
    pub work: Work,
}

/// Rates are in percent.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// By default 90 while over 1 GiB is in use, and otherwise 0.
    pub kernels: Option<i32>,
    pub encoder: i32,
    pub decoder: i32,
    pub error: i32,
    /// A burst that only the driver's samples show.
    pub burst_at: Option<jiff::Timestamp>,
}

impl Default for Card {
    fn default() -> Card {
        Card {
            name: b"NVIDIA H100 80GB HBM3",
            total_mib: Some(81559),
            unowned_mib: 0,
            error: 0,
            cuda_error: 0,
            mode: 0,
            has_minor: true,
            has_prefix: true,
            numa: 0,
            mig: false,
            parent: None,
            work: Work::default(),
        }
    }
}

#[derive(Default)]
pub struct Machine {
    /// Whole cards first, then slices.
    pub cards: Vec<Card>,
    /// Row, pid, MiB and lists.
    pub clients: Vec<(usize, i32, i32, &'static str)>,
    /// Two rows, their PCIe level and their NVLinks.
    pub links: Vec<(usize, usize, i32, i32)>,
    pub error: i32,
    pub init_ms: i32,
    pub persistence_off: bool,
    /// "query", "mps", "touch", "links" or "work".
    pub hang: Option<&'static str>,
    pub quirks: Vec<&'static str>,
}

impl Machine {
    /// They sort against the index order, as minor numbers do, so that a mix-up shows.
    pub fn uuid(&self, row: usize) -> String {
        let kind = if self.cards[row].parent.is_some() { "MIG-" } else { "GPU-" };
        let kind = if self.cards[row].has_prefix { kind } else { "" };
        format!("{kind}{:02x}c0ffee-1111-2222-3333-444455556666", 0xff - row)
    }

    pub(super) fn file(&self) -> Vec<u8> {
        let persistence = u8::from(!self.persistence_off);
        let mut file = format!("driver {} {} 0\npersistence {persistence}\n", self.error, self.init_ms).into_bytes();
        file.extend(self.hang.iter().flat_map(|place| format!("hang {place}\n").into_bytes()));
        file.extend(self.quirks.iter().flat_map(|quirk| format!("quirk {quirk}\n").into_bytes()));
        for (row, card) in self.cards.iter().enumerate() {
            let Card { unowned_mib, error, cuda_error, mode, .. } = card;
            let minor = if card.has_minor { (self.cards.len() - 1 - row) as i32 } else { -1 };
            let (total, mig, parent) = (card.total_mib.unwrap_or(-1), u8::from(card.mig), card.parent.unwrap_or(-1));
            let uuid = self.uuid(row);
            let numbers = format!("{minor} {total} {unowned_mib} {error} {cuda_error} {mode} {mig} {parent}");
            file.extend([format!("gpu {uuid} {numbers} ").as_bytes(), card.name, b"\n"].concat());
            file.extend(format!("numa {row} {}\n", card.numa).bytes());
            let Work { kernels, encoder, decoder, error, burst_at } = card.work;
            let (kernels, burst) = (kernels.unwrap_or(-1), burst_at.map_or(0, |time| time.as_microsecond()));
            file.extend(format!("work {row} {kernels} {encoder} {decoder} {error} {burst}\n").bytes());
        }
        for (a, b, level, nvlinks) in &self.links {
            file.extend(format!("link {a} {b} {level} {nvlinks}\n").bytes());
        }
        for (row, pid, mib, lists) in &self.clients {
            file.extend(format!("proc {row} {pid} {mib} {lists}\n").bytes());
        }
        file
    }
}
