//! The Kubernetes releases that keelet can be, and the table of what differs between them.

use std::fmt;
use std::str::{FromStr, SplitAsciiWhitespace};

const TABLE: &str = include_str!("releases.txt");

/// A minor release of Kubernetes that keelet knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    minor: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no release that this keelet knows; give one from {oldest} to {newest}", oldest = Release::OLDEST, newest = Release::NEWEST)]
pub struct UnknownRelease(String);

/// One line of the table.
pub(crate) struct Row {
    pub name: &'static str,
    /// One cell for each release, oldest first, and for a gate one more.
    cells: SplitAsciiWhitespace<'static>,
}

impl Release {
    pub const OLDEST: Self = Self { minor: 34 };
    pub const NEWEST: Self = Self { minor: 36 };

    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        (Self::OLDEST.minor..=Self::NEWEST.minor).map(|minor| Self { minor })
    }

    /// Returns the known release that is nearest to a version such as `v1.35.2-eks-1`.
    pub fn nearest_to(version: &str) -> Option<Self> {
        Some(Self { minor: minor_of(version)?.clamp(Self::OLDEST.minor, Self::NEWEST.minor) })
    }

    pub fn minor(self) -> u32 {
        self.minor
    }

    /// Whether the proxier leaves out a Service that is labelled as headless, although it has a cluster IP.
    pub fn skips_services_labelled_headless(self) -> bool {
        self.cell("default", "skipServicesLabelledHeadless").is_some()
    }

    pub fn deprecates_ipvs(self) -> bool {
        self.cell("default", "ipvsDeprecationWarning").is_some()
    }

    /// Returns what the Node reports as `kubeletVersion`.
    pub fn kubelet_version(self) -> String {
        format!("{}+keelet.{}", self.cell("version", "kubelet").unwrap_or_default(), env!("CARGO_PKG_VERSION"))
    }

    /// Returns this release's cell in a row of the table, or `None` if the release lacks what the row names.
    pub(crate) fn cell(self, kind: &str, name: &str) -> Option<&'static str> {
        rows(kind).find(|row| row.name == name)?.cell(self)
    }
}

impl Row {
    pub fn cell(&self, release: Release) -> Option<&'static str> {
        let column = (release.minor - Release::OLDEST.minor) as usize;
        self.cells.clone().nth(column).filter(|cell| *cell != "-")
    }

    /// Returns what keelet does about a gate that is changed.
    pub fn support(&self) -> Option<&'static str> {
        self.cells.clone().next_back()
    }
}

/// Returns the rows of one kind: `version`, `default`, `flag` or `gate`.
pub(crate) fn rows(kind: &str) -> impl Iterator<Item = Row> {
    TABLE.lines().filter_map(move |line| {
        let mut words = line.strip_prefix(kind)?.split_ascii_whitespace();
        Some(Row { name: words.next()?, cells: words })
    })
}

fn minor_of(version: &str) -> Option<u32> {
    let rest = version.trim().trim_start_matches('v').strip_prefix("1.")?;
    rest.split(['.', '+', '-']).next()?.parse().ok()
}

impl FromStr for Release {
    type Err = UnknownRelease;

    /// The control plane's flag of the same name takes `kube=1.35`, so that is read too.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let minor = minor_of(text.trim().trim_start_matches("kube="));
        Self::all().find(|release| Some(release.minor) == minor).ok_or_else(|| UnknownRelease(text.trim().into()))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "1.{}", self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_has_a_cell_for_each_release() {
        let releases = Release::all().count();
        let kinds = [("version", releases), ("default", releases), ("flag", releases), ("gate", releases + 1)];
        for (kind, cells) in kinds {
            rows(kind).for_each(|row| assert_eq!(row.cells.count(), cells, "{}", row.name));
        }
        let lines = TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        assert_eq!(lines.count(), kinds.iter().flat_map(|(kind, _)| rows(kind)).count());
        for release in Release::all() {
            assert_eq!(release.kubelet_version().parse().ok(), Some(release));
        }
    }

    #[test]
    fn versions_are_read_as_people_and_clusters_write_them() {
        for text in ["1.35", "v1.35", "1.35.2", " 1.35\r\n", "kube=1.35"] {
            assert_eq!(text.parse::<Release>().unwrap().to_string(), "1.35", "{text:?}");
        }
        for text in ["1.33", "1.99", "35", "1.3", "latest", ""] {
            assert!(text.parse::<Release>().unwrap_err().to_string().contains("give one from 1.34 to 1.36"), "{text}");
        }
        let nearest = ["v1.29.0", "v1.35.1-gke.100", "v1.40.0+k3s1", ""].map(Release::nearest_to);
        assert_eq!(nearest, [Some(Release::OLDEST), "1.35".parse().ok(), Some(Release::NEWEST), None]);
    }
}
