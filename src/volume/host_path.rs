//! hostPath volumes. They belong to the node, so there is nothing to tear down.

use std::fs;
use std::os::unix::fs::FileTypeExt;

use keelet_host::{IoContext, files, if_present};
use keelet_model::{HostPathType, HostPathVolumeSource};

use super::error::Error;
use super::mounted::MountedVolume;

pub fn set_up(HostPathVolumeSource { path, r#type }: &HostPathVolumeSource) -> Result<MountedVolume, Error> {
    let mounted = MountedVolume { path: path.clone(), ..MountedVolume::default() };
    let (noun, has_type): (_, fn(&fs::FileType) -> bool) = match r#type {
        HostPathType::Unchecked => return Ok(mounted),
        HostPathType::Directory | HostPathType::DirectoryOrCreate => ("directory", fs::FileType::is_dir),
        HostPathType::File | HostPathType::FileOrCreate => ("file", fs::FileType::is_file),
        HostPathType::Socket => ("socket file", FileTypeExt::is_socket),
        HostPathType::CharDevice => ("character device", FileTypeExt::is_char_device),
        HostPathType::BlockDevice => ("block device", FileTypeExt::is_block_device),
    };
    match (if_present(fs::metadata(path)).on("inspect", path)?, r#type) {
        (Some(found), _) if has_type(&found.file_type()) => {}
        (None, HostPathType::DirectoryOrCreate) => files::make_dirs(path, 0o755)?,
        // The file is opened for appending, so that one which someone has just created is not truncated.
        (None, HostPathType::FileOrCreate) => {
            drop(fs::File::options().append(true).create(true).open(path).on("create", path)?)
        }
        _ => return Err(Error::Invalid(format!("hostPath type check failed: {} is not a {noun}", path.display()))),
    }
    Ok(mounted)
}
