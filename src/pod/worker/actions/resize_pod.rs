//! Changes the resources of running containers and of their pod's cgroup.

use std::io;
use std::path::PathBuf;

use keelet_host::blocking;

use super::ActionRunner;
use crate::pod::worker::resize::ResizeChange;
use crate::pod::{WaitingReason, metrics};
use crate::runtime;

#[derive(Debug, thiserror::Error)]
enum ResizeError {
    #[error(transparent)]
    Host(#[from] io::Error),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error("cannot set {what} to a memory limit ({limit}) below current usage ({used})")]
    MemoryInUse { what: String, limit: i64, used: i64 },
}

impl ActionRunner {
    pub async fn resize(&self, change: ResizeChange) -> Result<(), WaitingReason> {
        let began = std::time::Instant::now();
        let outcome = self.try_resize(change).await;
        metrics::RESIZE_DURATION.with(&[&outcome.is_ok().to_string()]).observe(began.elapsed().as_secs_f64() * 1e3);
        outcome.map_err(|error| WaitingReason::new("Error", error))
    }

    /// The pod's cgroup is widened first and narrowed last, so that it never holds a container below its own limit.
    async fn try_resize(&self, ResizeChange { pod_limits, updates }: ResizeChange) -> Result<(), ResizeError> {
        let cgroups = &self.runtime.generator.cgroups;
        self.runtime.generator.resource_managers.checkpoint().await?;
        if let Some([wide, _]) = &pod_limits {
            cgroups.ensure_pod(&self.pod, wide.clone()).await?;
        }
        for update in updates {
            let limit = Some(update.resources.memory_limit_in_bytes).filter(|limit| *limit > 0);
            self.check_memory_fits(format!("container {:?}", update.name), update.cgroup, limit).await?;
            self.runtime.cri.update_container(&update.id, update.resources).await?;
        }
        let Some([_, wanted]) = pod_limits else { return Ok(()) };
        self.check_memory_fits("the pod".into(), Some(cgroups.pod_path(&self.pod)), wanted.memory).await?;
        Ok(cgroups.ensure_pod(&self.pod, wanted).await?)
    }

    /// The kernel would kill a process to get below a new memory limit.
    async fn check_memory_fits(
        &self,
        what: String,
        cgroup: Option<PathBuf>,
        limit: Option<i64>,
    ) -> Result<(), ResizeError> {
        let Some((cgroup, limit)) = cgroup.zip(limit) else { return Ok(()) };
        let cgroups = self.runtime.generator.cgroups.clone();
        let read = move || (cgroups.stats(&cgroup).memory_limit(), cgroups.stats(&cgroup).memory());
        let (old_limit, memory) = blocking(read).await;
        let is_lowered = old_limit.is_none_or(|old_limit| limit < old_limit);
        match memory.map(|memory| memory.working_set) {
            Some(used) if is_lowered && used >= limit => Err(ResizeError::MemoryInUse { what, limit, used }),
            _ => Ok(()),
        }
    }
}
