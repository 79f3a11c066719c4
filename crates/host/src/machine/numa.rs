//! The machine's NUMA nodes: how much memory each has, and how far apart they are.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use super::kernel_files::read_number;
use crate::files::{names_in, read_text};

#[derive(Clone, Debug, Default)]
pub struct NumaNode {
    pub id: u32,
    /// This includes the huge pages.
    pub memory_bytes: i64,
    /// The number of huge pages, keyed by page size in bytes.
    pub huge_pages: BTreeMap<i64, i64>,
    /// The relative cost of reaching each node's memory, keyed by node id.
    pub distances: BTreeMap<u32, u32>,
}

/// Lists the nodes in the order of their ids. A kernel that is built without NUMA has none.
pub(super) fn nodes() -> io::Result<Vec<NumaNode>> {
    let root = Path::new("/sys/devices/system/node");
    let ids = names_in(root)?.into_iter().filter_map(|name| name.strip_prefix("node")?.parse().ok());
    let mut ids: Vec<u32> = ids.collect();
    ids.sort();
    let describe = |&id: &u32| {
        let dir = root.join(format!("node{id}"));
        let meminfo = read_text(dir.join("meminfo"))?;
        let kibibytes = meminfo.split_whitespace().skip_while(|word| *word != "MemTotal:").nth(1);
        let distances = read_text(dir.join("distance"))?;
        let distances = distances.split_whitespace().filter_map(|word| word.parse().ok());
        Ok(NumaNode {
            id,
            memory_bytes: kibibytes.and_then(|word| word.parse().ok()).unwrap_or(0) * 1024,
            huge_pages: huge_pages(&dir.join("hugepages"))?,
            distances: ids.iter().copied().zip(distances).collect(),
        })
    };
    ids.iter().map(describe).collect()
}

/// Reads a `hugepages` directory, of which there is one for the machine and one for each node.
pub(super) fn huge_pages(dir: &Path) -> io::Result<BTreeMap<i64, i64>> {
    let mut pages = BTreeMap::new();
    for name in names_in(dir)? {
        if let Ok(kibibytes) = name.trim_start_matches("hugepages-").trim_end_matches("kB").parse::<i64>() {
            pages.insert(kibibytes * 1024, read_number(dir.join(name).join("nr_hugepages"))?);
        }
    }
    Ok(pages)
}
