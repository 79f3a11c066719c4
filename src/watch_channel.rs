//! Publishes a value on a `watch` channel without waking its receivers for nothing.

use tokio::sync::watch;

/// The receivers always get the new value, but are woken only if it differs.
pub fn send_if_different<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|current| {
        let differs = *current != value;
        *current = value;
        differs
    });
}
