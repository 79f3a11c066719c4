//! The daemon's side of `keelet explain`. It answers from memory, so it works while the API server and the runtime
//! are down.

mod explainer;
mod node;
mod pod;
pub mod protocol;
mod socket;
mod text;

pub use self::explainer::{Explainer, StartedNode};
pub use self::socket::serve;
