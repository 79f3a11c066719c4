//! Sets of NUMA nodes.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};

use keelet_host::machine::cpus::CpuSet;

/// Bit n stands for the node with the id n. Of two sets of one size, the smaller is the one with the lower nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NumaMask(u64);

impl NumaMask {
    pub const EMPTY: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);
    /// A node with this id or a higher one is in no set.
    pub const LIMIT: u32 = u64::BITS;

    pub fn of(id: u32) -> Self {
        Self(1u64.checked_shl(id).unwrap_or(0))
    }

    pub fn ids(self) -> impl Iterator<Item = u32> + Clone {
        let without_lowest = |bits: &u64| Some(bits & bits.wrapping_sub(1));
        std::iter::successors(Some(self.0), without_lowest).take_while(|bits| *bits != 0).map(u64::trailing_zeros)
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn is_empty(self) -> bool {
        self == Self::EMPTY
    }

    pub fn intersects(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    pub fn contains(self, other: Self) -> bool {
        (other - self).is_empty()
    }

    /// Returns all subsets but the empty one.
    pub fn subsets(self) -> impl Iterator<Item = Self> {
        let next_lower = move |subset: &Self| Some(Self(subset.0.wrapping_sub(1)) & self);
        std::iter::successors(Some(self), next_lower).take_while(|subset| !subset.is_empty())
    }
}

impl FromIterator<u32> for NumaMask {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        ids.into_iter().fold(Self::EMPTY, |mask, id| mask | Self::of(id))
    }
}

impl BitAnd for NumaMask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for NumaMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for NumaMask {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// Writes the kernel's list format, which `cpuset.mems` shares with the lists of CPUs.
impl fmt::Display for NumaMask {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        CpuSet(self.ids().collect()).fmt(out)
    }
}
