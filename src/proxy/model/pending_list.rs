//! Reduces a list to its differences from the model, page by page, so that a relist needs no room for a second model.

use std::collections::BTreeMap;

use super::objects::NamespacedName;
use crate::client::reflector::Page;

/// The pages of a list so far. Nothing of it takes effect before its end, because an endpoint may have moved to a slice
/// on a page that never comes.
pub struct PendingList<T> {
    /// All names in the list.
    names: Vec<NamespacedName>,
    changed: Vec<(NamespacedName, Option<T>)>,
}

impl<T> Default for PendingList<T> {
    fn default() -> Self {
        Self { names: Vec::new(), changed: Vec::new() }
    }
}

impl<T: PartialEq> PendingList<T> {
    /// Returns nothing until the last page. Then it returns each object that differs from `known`, and `None` for each
    /// that has gone. `known` must not change between the pages of a list.
    pub fn add(
        &mut self,
        page: Page<(NamespacedName, T)>,
        known: &BTreeMap<NamespacedName, T>,
    ) -> Vec<(NamespacedName, Option<T>)> {
        if page.is_first {
            *self = Self::default();
        }
        for (name, object) in page.objects {
            match known.get_key_value(&name) {
                // The known name is shared, and the listed one is freed.
                Some((name, same)) if *same == object => self.names.push(name.clone()),
                _ => {
                    self.names.push(name.clone());
                    self.changed.push((name, Some(object)));
                }
            }
        }
        if !page.is_last {
            return Vec::new();
        }
        let Self { mut names, mut changed } = std::mem::take(self);
        names.sort_unstable();
        let gone = known.keys().filter(|name| names.binary_search(name).is_err());
        changed.extend(gone.map(|name| (name.clone(), None)));
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(name: &str) -> NamespacedName {
        NamespacedName::new("n", name)
    }

    fn page(objects: &[(&str, u8)], is_first: bool, is_last: bool) -> Page<(NamespacedName, u8)> {
        Page { objects: objects.iter().map(|(key, value)| (name(key), *value)).collect(), is_first, is_last }
    }

    #[test]
    fn only_differences_are_kept_and_only_a_whole_list_counts() {
        let known = BTreeMap::from(["same", "changed", "gone"].map(|key| (name(key), 1)));
        let mut list = PendingList::default();
        assert_eq!(list.add(page(&[("gone", 1), ("abandoned", 1)], true, false), &known), []);
        assert_eq!(list.add(page(&[("same", 1), ("changed", 2)], true, false), &known), []);
        assert_eq!(list.changed.len(), 1);
        let differences = list.add(page(&[("added", 1)], false, true), &known);
        assert_eq!(differences, [(name("changed"), Some(2)), (name("added"), Some(1)), (name("gone"), None)]);
        assert_eq!(list.names.capacity() + list.changed.capacity(), 0);
    }
}
