//! The labels and annotations of sandboxes and containers, by which keelet, the kubelet and log collectors recognise
//! them.

pub const POD_NAME: &str = "io.kubernetes.pod.name";
pub const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
pub const POD_UID: &str = "io.kubernetes.pod.uid";
pub const CONTAINER_NAME: &str = "io.kubernetes.container.name";

pub const HASH: &str = "io.kubernetes.container.hash";
pub const RESTART_COUNT: &str = "io.kubernetes.container.restartCount";
pub const TERMINATION_MESSAGE_PATH: &str = "io.kubernetes.container.terminationMessagePath";
pub const TERMINATION_MESSAGE_POLICY: &str = "io.kubernetes.container.terminationMessagePolicy";
pub const PRE_STOP: &str = "io.kubernetes.container.preStopHandler";
pub const PORTS: &str = "io.kubernetes.container.ports";
pub const TERMINATION_GRACE: &str = "io.kubernetes.pod.terminationGracePeriod";

/// keelet's own annotation for the seconds to wait before the next start, should this container end. It outlives a
/// restart of keelet.
pub const BACK_OFF: &str = "keelet.io/back-off";

/// keelet's own annotation for the ids of a container's devices, as JSON keyed by resource. A damaged checkpoint is
/// rebuilt from it.
pub const DEVICES: &str = "keelet.io/devices";

/// keelet's own annotation for the file that a static pod came from. On the sandbox it outlives a restart of keelet,
/// and tells keelet's static pods from those that the kubelet has started.
pub const MANIFEST_ANNOTATION: &str = "keelet.io/manifest";

/// Whether a value of [`POD_UID`] is safe to use. A UID becomes part of the names of directories and cgroups.
pub fn is_usable_uid(uid: &str) -> bool {
    uid.len() <= 128
        && uid.starts_with(|c: char| c.is_ascii_alphanumeric())
        && uid.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

/// The value of [`HASH`]. A container whose hash differs from its spec's is replaced, by upstream too.
pub fn container_hash(name: &str, image: &str) -> String {
    let json = serde_json::json!({"image": image, "name": name}).to_string();
    let bytes: Vec<String> = json.bytes().map(|byte| byte.to_string()).collect();
    format!("{:x}", fnv1a(&format!("([]uint8)[{}]", bytes.join(" "))))
}

/// The 32-bit FNV-1a hash, which the kubelet takes of a value as Go prints it.
pub fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_upstreams() {
        assert_eq!(super::container_hash("test_container", "foo/image:v1"), "8e45cbd0");
    }
}
