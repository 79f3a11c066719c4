//! The daemon's side of `keelet explain`. It answers from memory, so it works while the API server and the runtime
//! are down.

mod explainer;
mod node;
mod pod;
pub mod protocol;
mod report;
mod routes;
mod socket;
mod start_up;
mod text;

pub use self::explainer::Explainer;
pub use self::routes::routes;
pub use self::socket::serve;
