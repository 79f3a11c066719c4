//! Processes: keelet's own, the programs that it runs, and those of containers.

mod allocator;
mod cgroup;
pub mod command;
mod current;
mod pidfd;
mod program_pages;
pub mod socket_holder;
pub mod tool;

pub use self::allocator::{release_free_memory, restart_without_thread_caches, use_one_malloc_arena};
pub use self::cgroup::cgroup_of;
pub use self::current::{ProcessUsage, current_usage, raise_open_files, set_oom_score_adj};
pub use self::pidfd::Pidfd;
pub use self::program_pages::release_startup_code;
