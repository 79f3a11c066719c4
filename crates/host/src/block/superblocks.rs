//! Searches a device for backup superblocks and partition tables, which blkid does not look for.
//!
//! They survive damage to the start of a disk, and show that a disk which looks blank must not be formatted.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use uuid::Uuid;

use crate::IoContext;

const SECTOR: usize = 512;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// The size of the largest region that is read.
const MAX_READ: u64 = 2 * MIB;

/// A superblock or header that was found on a device.
#[derive(Debug, PartialEq)]
pub struct DiskSignature {
    /// Describes the find for a message, as in "an ext superblock".
    pub kind: &'static str,
    pub offset: u64,
    pub uuid: Uuid,
    /// This is set for a primary superblock which proves that the filesystem has never been mounted.
    pub is_unused: bool,
}

/// Reads the regions where backup copies can be, and both ends of the device. Any failure to read is an error.
pub fn search(device: &Path) -> io::Result<Vec<DiskSignature>> {
    let mut file = File::open(device).on("open", device)?;
    let size = file.seek(SeekFrom::End(0)).on("measure", device)?;
    if size == 0 {
        return Err(io::Error::other("its size is zero")).on("read", device);
    }
    let mut signatures = Vec::new();
    let mut buffer = vec![0; MAX_READ as usize];
    let mut read_until = 0;
    for (start, length) in regions_to_read(size) {
        let end = (start + length).min(size);
        let start = start.max(read_until);
        if start >= end {
            continue;
        }
        let buffer = &mut buffer[..(end - start) as usize];
        file.read_exact_at(buffer, start).on("read", device)?;
        let sectors = buffer.as_chunks::<SECTOR>().0.iter().zip((start..).step_by(SECTOR));
        signatures.extend(sectors.filter_map(|(sector, offset)| recognise(sector, offset)));
        read_until = end;
    }
    Ok(signatures)
}

/// Returns the length of each region, keyed by its offset.
fn regions_to_read(size: u64) -> BTreeMap<u64, u64> {
    // ext keeps copies in these block groups. A group's size is a power of two, or just short of one.
    let group_sizes = (23..=36).map(|bits| 1 << bits).chain([8, 16, 32, 64].map(|block| 65528 * block * KIB));
    let ext = group_sizes.flat_map(|bytes: u64| [1, 3, 5, 7, 9].map(|group| group * bytes));
    // XFS keeps a copy in each allocation group. The groups divide the size that the filesystem was made with, and the
    // device may have grown since.
    let round = [64 * MIB, GIB, 64 * GIB].into_iter().flat_map(|step| (1..64).map(move |count| count * step));
    let quarters = (1..256).map(|count| count * 256 * MIB);
    // On a striped device a group is one stripe unit shorter; the largest group is one block short of 1 TiB.
    let xfs_grown = round.chain(quarters).flat_map(|at| [at, at - 64 * KIB]).chain([1024 * GIB - 4 * KIB]);
    let points = ext.chain(xfs_grown).map(|at| (at, 4 * KIB));
    let around = |at: u64| (at.saturating_sub(MAX_READ / 2) / KIB * KIB, MAX_READ);
    let xfs_groups = [2, 4, 8, 16, 32]
        .into_iter()
        .flat_map(|groups| [around(size / groups), ((size / groups).saturating_sub(4 * MIB) / KIB * KIB, 4 * KIB)]);
    let mut regions_to_read = BTreeMap::new();
    for (start, length) in points.chain(xfs_groups).chain([around(0), around(size)]) {
        let longest = regions_to_read.entry(start).or_insert(length);
        *longest = length.max(*longest);
    }
    regions_to_read
}

/// Checks a sector for the magic numbers of ext, XFS and GPT.
fn recognise(sector: &[u8; SECTOR], offset: u64) -> Option<DiskSignature> {
    let word = |at: usize| [sector[at], sector[at + 1], sector[at + 2], sector[at + 3]];
    let signature = |kind, uuid_at: usize, is_unused| {
        Some(DiskSignature { kind, offset, uuid: Uuid::from_slice(&sector[uuid_at..uuid_at + 16]).ok()?, is_unused })
    };
    let [block_bits, blocks_per_group, mounted_at, revision] = [24, 32, 44, 76].map(word).map(u32::from_le_bytes);
    if sector[56..58] == [0x53, 0xef] && block_bits <= 6 && blocks_per_group > 0 && revision <= 1 {
        signature("an ext superblock", 104, offset == KIB && mounted_at == 0)
    } else if sector.starts_with(b"XFSB") && u32::from_be_bytes(word(4)).is_power_of_two() {
        let is_in_progress = sector[126] != 0;
        signature("an XFS superblock", 32, offset == 0 && is_in_progress)
    } else if sector.starts_with(b"XAGF\0\0\0\x01") {
        signature("an XFS group header", 64, false)
    } else if sector.starts_with(b"EFI PART\0\0\x01\0") {
        signature("a GPT header", 56, false)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches a sparse file of this size, after running a script that gets the file as `$0`.
    fn search_after(size: &str, script: &str) -> io::Result<Vec<DiskSignature>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        // A user other than root often lacks the directories of mkfs in the search path.
        let script = format!("PATH=\"$PATH:/usr/sbin:/sbin\"; truncate -s {size} $0; {script}");
        let made = std::process::Command::new("sh").args(["-ec", &script]).arg(file.path()).output().unwrap();
        assert!(made.status.success(), "{script}: {}", String::from_utf8_lossy(&made.stderr));
        search(file.path())
    }

    #[test]
    fn filesystems_show_without_their_first_megabytes() {
        let cases = [
            ("32M", "mkfs.ext4 -b 1024 $0"),
            ("300M", "mkfs.ext4 -b 4096 -O ^has_journal $0"),
            ("5G", "mkfs.ext4 -b 4096 -O bigalloc,^has_journal $0"),
            ("333M", "mkfs.xfs $0"),
            ("1G", "mkfs.xfs $0; truncate -s 7000M $0"),
            ("3G", "mkfs.xfs -d su=64k,sw=1 $0; truncate -s 7000M $0"),
        ];
        for (size, make) in cases {
            let signatures = search_after(size, &format!("{make}; fallocate --punch-hole --length 4M $0")).unwrap();
            assert!(!signatures.is_empty() && !signatures.iter().any(|signature| signature.is_unused), "{size} {make}");
        }
    }

    #[test]
    fn a_blank_device_has_none_and_one_without_content_is_an_error() {
        assert_eq!(search_after("100M", ":").unwrap(), []);
        assert!(search_after("0", ":").is_err());
    }

    #[test]
    fn only_ext_that_was_never_mounted_and_xfs_in_the_making_are_unused() {
        let is_unused = |size, script| search_after(size, script).unwrap().iter().any(|signature| signature.is_unused);
        assert!(is_unused("8M", "mkfs.ext4 $0") && !is_unused("8M", "mkfs.ext4 $0; debugfs -wR 'ssv mtime now' $0"));
        assert!(!is_unused("300M", "mkfs.xfs $0"));
        assert!(is_unused("300M", "mkfs.xfs $0; xfs_db -x -c 'sb 0' -c 'write -d inprogress 1' $0"));
    }
}
