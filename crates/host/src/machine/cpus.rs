//! Sets of CPUs, and how the machine's CPUs share cores, sockets and memory.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, io};

use super::kernel_files::read_number;
use crate::files::{names_in, read_text};

/// Linux cannot have this many CPUs. The limit bounds the memory that a range expands to.
const MAX_CPU: u32 = 1 << 16;

/// A set of CPU IDs. Its text has the kernel's list format, as in `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuSet(pub BTreeSet<u32>);

/// The text is not a list of CPUs.
#[derive(Clone, Debug, PartialEq)]
pub struct ParseCpuSetError {
    list: String,
}

impl fmt::Display for ParseCpuSetError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?} is not a list of CPUs such as 0-3,8", self.list)
    }
}

impl std::error::Error for ParseCpuSetError {}

impl FromStr for CpuSet {
    type Err = ParseCpuSetError;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|all| !all.is_empty() && *all.end() < MAX_CPU)
        };
        let ranges: Option<Vec<_>> = list.trim().split_terminator(',').map(range).collect();
        let ranges = ranges.ok_or_else(|| ParseCpuSetError { list: list.into() })?;
        Ok(Self(ranges.into_iter().flatten().collect()))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let all = Vec::from_iter(self.0.iter().copied());
        let ranges = all.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        out.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

/// One hardware thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu {
    pub id: u32,
    /// A core is identified by the lowest ID of its CPUs.
    pub core: u32,
    pub socket: i64,
    pub numa_node: u32,
    /// The id of its last-level cache, or of its socket where the kernel tells none.
    pub uncore_cache: i64,
}

/// Lists the CPUs that are online. Where a virtual machine reports no topology, each CPU counts as a core.
pub fn online() -> io::Result<Vec<Cpu>> {
    let root = Path::new("/sys/devices/system/cpu");
    let set = |path: &Path| read_text(path)?.parse::<CpuSet>().map_err(io::Error::other);
    let describe = |id| {
        let dir = root.join(format!("cpu{id}"));
        let siblings = set(&dir.join("topology/thread_siblings_list")).unwrap_or_default();
        let socket = read_number(dir.join("topology/physical_package_id")).unwrap_or(0);
        Ok(Cpu {
            id,
            core: siblings.0.first().copied().unwrap_or(id),
            socket,
            uncore_cache: read_number(dir.join("cache/index3/id")).unwrap_or(socket),
            numa_node: names_in(&dir)?.iter().find_map(|name| name.strip_prefix("node")?.parse().ok()).unwrap_or(0),
        })
    };
    set(&root.join("online"))?.0.into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn lists_are_read_loosely_and_written_tightly() {
        for (given, written) in [("", ""), ("3, 0-1,2,8\n", "0-3,8"), ("5,6", "5-6")] {
            assert_eq!(given.parse::<CpuSet>().unwrap().to_string(), written);
        }
        for bad in ["a", "3-1", "0-4000000000", "-1", "1,,2"] {
            assert!(bad.parse::<CpuSet>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_accepted_cpu_lists_are_bounded_and_round_trip(
            text in r".{0,12}|[0-9, +-]{0,16}|([0-9]{1,2}(-[0-9]{1,3})?,){0,4}|6553[0-9](-[0-9]{5,11})?",
        ) {
            if let Ok(cpus) = text.parse::<CpuSet>() {
                prop_assert!(cpus.0.last() < Some(&MAX_CPU));
                prop_assert_eq!(cpus.to_string().parse::<CpuSet>().unwrap(), cpus);
            }
        }

        #[test]
        fn fuzz_written_cpu_sets_read_back(ids in prop::collection::btree_set(0..64u32, 0..40)) {
            let runs = ids.iter().filter(|id| !ids.contains(&(*id + 1))).count();
            let cpus = CpuSet(ids);
            let text = cpus.to_string();
            prop_assert_eq!(text.split_terminator(',').count(), runs);
            prop_assert_eq!(text.parse::<CpuSet>().unwrap(), cpus);
        }
    }
}
