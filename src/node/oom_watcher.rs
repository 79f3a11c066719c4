//! Records a `SystemOOM` event for each process that the kernel kills because the whole machine is out of memory.

use std::convert::Infallible;
use std::io;

use keelet_host::kernel::kmsg::KernelLog;
use tracing::warn;

use crate::client::events::EventRecorder;

/// Returns only if the kernel's log cannot be read.
pub async fn run(events: &EventRecorder) {
    let Err(error) = read_kernel_log(events).await;
    warn!(%error, "the Node gets no SystemOOM events");
}

async fn read_kernel_log(events: &EventRecorder) -> io::Result<Infallible> {
    let mut log = KernelLog::open()?;
    let mut parser = Parser::default();
    loop {
        for message in log.read().await? {
            if let Some((pid, name)) = parser.victim(&message) {
                events.warning("SystemOOM", format!("System OOM encountered, victim process: {name}, pid: {pid}"));
            }
        }
    }
}

/// Since Linux 5.1, the line with the victim says whose memory ran out. Before that, earlier lines do.
#[derive(Default)]
struct Parser {
    /// Whether the report that is being read is about the machine, and not about a cgroup's limit.
    is_system_wide: bool,
}

impl Parser {
    /// The pid and the name of the process, if this message ends the report of a system-wide kill.
    fn victim<'a>(&mut self, message: &'a str) -> Option<(u32, &'a str)> {
        let names_a_limit = message.starts_with("Memory cgroup out of memory")
            || message.starts_with("oom-kill:constraint=CONSTRAINT_MEMCG")
            || (message.starts_with("Task in ") && message.contains(" killed as a result of limit of "));
        if names_a_limit {
            self.is_system_wide = false;
        } else if message.starts_with("Out of memory") || message.contains(" invoked oom-killer:") {
            self.is_system_wide = true;
        }
        let (pid, rest) = message.split_once("Killed process ")?.1.split_once(" (")?;
        // A name can hold anything, also brackets.
        let (name, _) = rest.rsplit_once(") total-vm:").or_else(|| rest.rsplit_once(')'))?;
        let is_system_wide = std::mem::take(&mut self.is_system_wide);
        is_system_wide.then_some((pid.parse().ok()?, name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn victims(log: &str) -> Vec<(u32, &str)> {
        let mut parser = Parser::default();
        log.lines().filter_map(|line| parser.victim(line.trim())).collect()
    }

    #[test]
    fn only_the_machines_own_shortage_counts() {
        let log = "
            hog invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=999
            oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=a,mems_allowed=0,oom_memcg=/kubepods/a,task=hog
            Memory cgroup out of memory: Killed process 10 (hog) total-vm:9kB, anon-rss:8kB, UID:0 oom_score_adj:999
            Memory cgroup out of memory: Killed process 11 (Out of memory) total-vm:9kB, anon-rss:8kB
            java invoked oom-killer: gfp_mask=0x140cca(GFP_HIGHUSER_MOVABLE|__GFP_COMP), order=0, oom_score_adj=0
            oom-kill:constraint=CONSTRAINT_NONE,nodemask=(null),cpuset=/,mems_allowed=0,global_oom,task_memcg=/a,task=java
            Out of memory: Killed process 20 (java) total-vm:9kB, anon-rss:8kB, UID:0 oom_score_adj:0
            oom_reaper: reaped process 20 (java), now anon-rss:0kB, file-rss:0kB, shmem-rss:0kB
            Out of memory (oom_kill_allocating_task): Killed process 21 ((sd-pam)) total-vm:9kB, anon-rss:8kB";
        assert_eq!(victims(log), [(20, "java"), (21, "(sd-pam)")]);
    }

    #[test]
    fn older_kernels_name_the_victim_on_a_line_of_its_own() {
        let log = "
            hog invoked oom-killer: gfp_mask=0x6000c0(GFP_KERNEL), nodemask=(null), order=0, oom_score_adj=999
            Task in /kubepods/a/b killed as a result of limit of /kubepods/a
            Memory cgroup out of memory: Kill process 10 (hog) score 1999 or sacrifice child
            Killed process 10 (hog) total-vm:9kB, anon-rss:8kB
            Out of memory: Kill process 20 (parent) score 900 or sacrifice child
            Killed process 22 (a child) total-vm:9kB, anon-rss:8kB";
        assert_eq!(victims(log), [(22, "a child")]);
    }
}
