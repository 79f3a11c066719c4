//! The tables of iptables that keelet writes to.

/// The tables, in the order in which they are written. That order translates traffic to its new endpoints before the
/// filter table blocks the old ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Nat,
    Filter,
    Mangle,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Nat, Self::Filter, Self::Mangle];

    pub fn name(self) -> &'static str {
        ["nat", "filter", "mangle"][self as usize]
    }
}

/// Identifies a chain by its table and name.
pub type ChainId = (Table, String);
