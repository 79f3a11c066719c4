//! Counts the uses of bound addresses and of the elements of sets, which several Services can share.

use std::collections::{BTreeMap, BTreeSet};

/// How many ports use each item.
pub struct RefCounts<T>(BTreeMap<T, u32>);

/// The items to add to the kernel, and those to remove from it.
pub struct Delta<T> {
    pub added: Vec<T>,
    pub removed: Vec<T>,
}

impl<T: Ord + Clone> RefCounts<T> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Counts `wanted` from scratch, and returns how it differs from what the kernel has.
    pub fn reset(&mut self, wanted: Vec<T>, found: &BTreeSet<T>) -> Delta<T> {
        self.0.clear();
        let mut added = self.exchange(Vec::new(), wanted).added;
        added.retain(|one| !found.contains(one));
        Delta { added, removed: found.iter().filter(|one| !self.0.contains_key(one)).cloned().collect() }
    }

    /// Counts `new` in and `old` out, and returns the items that gained their first use or lost their last.
    pub fn exchange(&mut self, mut old: Vec<T>, mut new: Vec<T>) -> Delta<T> {
        new.retain(|item| self.increment(item));
        old.retain(|item| self.decrement(item));
        Delta { added: new, removed: old }
    }

    /// Returns whether this is the item's first use.
    fn increment(&mut self, item: &T) -> bool {
        let count = self.0.entry(item.clone()).or_insert(0);
        *count += 1;
        *count == 1
    }

    /// Returns whether this was the item's last use.
    fn decrement(&mut self, item: &T) -> bool {
        let Some(count) = self.0.get_mut(item) else { return false };
        *count -= 1;
        let was_last = *count == 0;
        if was_last {
            self.0.remove(item);
        }
        was_last
    }
}
