//! Kubernetes events.
//!
//! The [`EventRecorder`] logs an event, adds it to the [`timeline`] and queues it, without waiting. The [`sink`] task
//! passes it through the [`correlator`] and writes it to the API server.

mod correlator;
mod event;
mod recorder;
mod sink;
pub mod timeline;
mod wait_reason;

pub use self::recorder::EventRecorder;
pub use self::wait_reason::WaitReason;
