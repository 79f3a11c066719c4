//! Mount points on the host. Removal takes only empty directories, so it cannot reach a volume's data.

use std::io;
use std::path::Path;

use keelet_host::mounts::Mount;
use keelet_host::mounts::namespace::on_host;
use keelet_host::process::tool::ToolLockFile;
use keelet_host::{IoContext, files, if_present, mounts};

/// Runs blocking work on one path of the host.
pub async fn with_path<T: Send + 'static>(path: &Path, work: fn(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = path.to_owned();
    on_host(move || work(&path)).await
}

pub async fn mount_at(path: &Path) -> io::Result<Option<Mount>> {
    with_path(path, mounts::at).await
}

/// Looks for the path in its parent directory, because a mount of a dead server does not answer a stat.
pub async fn exists(path: &Path) -> io::Result<bool> {
    with_path(path, |path| {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(true) };
        Ok(files::names_in(parent)?.iter().any(|found| name == found.as_str()))
    })
    .await
}

pub async fn make_dir(dir: &Path) -> io::Result<()> {
    with_path(dir, |dir| files::make_dirs(dir, 0o750)).await
}

/// Fails while the host has another mount of the global mount on `dir`, which a driver would leave in place.
pub async fn ensure_sole_mount(root: &Path, dir: &Path) -> io::Result<()> {
    let root = root.to_owned();
    let dir = dir.to_owned();
    on_host(move || {
        let Some(global_mount) = mounts::at(&dir)? else { return Ok(()) };
        let root = std::fs::canonicalize(&root).on("resolve", &root)?;
        match mounts::table()?.iter().find(|other| keeps_in_use(other, &global_mount, &root)) {
            Some(Mount { point, .. }) => {
                let cause = format!("the host also has it mounted on {}; unmount that", point.display());
                Err(io::Error::new(io::ErrorKind::ResourceBusy, cause))
            }
            None => Ok(()),
        }
    })
    .await
}

fn keeps_in_use(other: &Mount, global_mount: &Mount, root: &Path) -> bool {
    // Another volume may have a global mount of the same filesystem, and the root directory may be mounted a second
    // time.
    let is_global_mount = other.point.to_string_lossy().contains("/plugins/kubernetes.io/");
    // Other volumes may be directories of this one, as on an NFS export.
    let is_part = other.root.starts_with(&global_mount.root) && !other.point.starts_with(root);
    other.device == global_mount.device && !is_global_mount && (other.root == global_mount.root || is_part)
}

pub async fn unmount(path: &Path) -> io::Result<()> {
    with_path(path, mounts::unmount).await
}

/// Removes a directory if it exists. Fails if it is a mount point, or holds anything.
pub async fn remove_empty(dir: &Path) -> io::Result<()> {
    with_path(dir, |dir| match if_present(std::fs::remove_dir(dir)) {
        // Some drivers put a link in place of a mount.
        Err(error) if error.kind() == io::ErrorKind::NotADirectory && dir.is_symlink() => files::remove_file(dir),
        outcome => outcome.map(drop).on("remove", dir),
    })
    .await
}

pub async fn remove(dir: &Path) -> io::Result<()> {
    unmount(dir).await?;
    remove_empty(dir).await
}

/// Removes the mount point and makes it again. That unmounts the copies in other mount namespaces, which keep a device
/// busy.
pub async fn unmount_in_other_namespaces(dir: &Path) -> io::Result<()> {
    remove_empty(dir).await?;
    make_dir(dir).await
}

pub async fn mount(
    tool_lock: &ToolLockFile,
    source: &Path,
    dir: &Path,
    fs_type: &str,
    options: &[String],
) -> io::Result<()> {
    make_dir(dir).await?;
    let options = options.iter().map(String::as_str).filter(|option| !option.is_empty()).collect::<Vec<_>>().join(",");
    let options = (!options.is_empty()).then(|| format!("--options={options}"));
    tool_lock
        .tool("mount")
        .arg(format!("--types={fs_type}"))
        .args(options)
        .arg("--")
        .args([source, dir])
        .run()
        .await
        .map(drop)
}

/// Binds `source` on `dir`. The options need a remount, which is always repeated in case a crash came before it.
pub async fn bind(tool_lock: &ToolLockFile, source: &Path, dir: &Path, options: &[String]) -> io::Result<()> {
    if mount_at(dir).await?.is_none() {
        make_dir(dir).await?;
        let source = source.to_owned();
        let dir = dir.to_owned();
        on_host(move || mounts::bind(&source, &dir)).await?;
    }
    if !options.is_empty() {
        let options = format!("--options=remount,bind,{}", options.join(","));
        tool_lock.tool("mount").args([&options, "--target"]).arg(dir).run().await?;
    }
    Ok(())
}

/// Appends `ro` if asked to. It comes last, so that it overrides any `rw`.
pub fn with_read_only(mut options: Vec<String>, read_only: bool) -> Vec<String> {
    options.extend(read_only.then(|| "ro".into()));
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_of_the_same_files_keeps_a_volume_in_use() {
        let mount = |device: &str, root: &str, point: &str| Mount {
            device: device.into(),
            root: root.into(),
            point: point.into(),
            ..Mount::default()
        };
        let global_mount = mount("8:1", "/v", "/k/plugins/kubernetes.io/csi/d/1/globalmount");
        let cases = [
            (mount("8:1", "/v", "/mnt/backup"), true),
            (mount("8:1", "/v/db", "/mnt/backup"), true),
            (mount("8:1", "/v", "/k/pods/u/volumes/kubernetes.io~csi/v/mount"), true),
            (mount("8:1", "/v/inner", "/k/pods/u/volumes/kubernetes.io~csi/inner/mount"), false),
            (mount("8:1", "/v", "/data/k/plugins/kubernetes.io/csi/d/1/globalmount"), false),
            (mount("8:1", "/", "/"), false),
            (mount("8:2", "/v", "/mnt/backup"), false),
        ];
        for (other, wanted) in cases {
            assert_eq!(keeps_in_use(&other, &global_mount, "/k".as_ref()), wanted, "{other:?}");
        }
    }
}
