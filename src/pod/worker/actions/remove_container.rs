//! Removes a container that has exited, with its files.

use std::io;
use std::path::{Path, PathBuf};

use keelet_host::{blocking, files};
use tracing::warn;

use super::ActionRunner;
use crate::client::events::WaitReason;
use crate::pod::observed_state::Instance;
use crate::pod::spec::sandbox;
use crate::runtime::rotated_logs;

impl ActionRunner {
    /// Its log, its termination message and its markers go with it.
    pub async fn remove(&self, instance: &Instance) {
        let paths = &self.runtime.generator.config.paths;
        let own_dirs = [paths.pod(&self.pod.meta.uid).join("containers"), sandbox::log_dir(paths, &self.pod)];
        let mut own: Vec<PathBuf> =
            instance.files.iter().filter(|file| own_dirs.iter().any(|dir| file.starts_with(dir))).cloned().collect();
        own.push(self.log_link(&instance.name, &instance.id));
        own.extend(self.marker_files(&instance.id));
        self.retry_until_done(WaitReason::Teardown, &format!("RemoveContainer for {}", instance.name), || {
            self.runtime.cri.remove_container(&instance.id)
        })
        .await;
        if let Err(error) = blocking(move || own.iter().try_for_each(|file| remove_with_rotated(file))).await {
            warn!(pod = %self.pod, %error, "cannot remove a container's files");
        }
    }
}

fn remove_with_rotated(file: &Path) -> io::Result<()> {
    if file.extension().is_some_and(|ending| ending == "log") && !file.is_symlink() {
        rotated_logs::list(file)?.iter().try_for_each(rotated_logs::RotatedLog::remove)?;
    }
    files::remove_file(file)
}
