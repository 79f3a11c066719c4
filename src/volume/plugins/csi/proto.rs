//! The messages and the client that are generated from `proto/csi.proto`.

include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));

/// These requests hold Secrets and tokens, so only their volume's ID is printed.
macro_rules! debug_without_secrets {
    ($($name:ident),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.debug_struct(stringify!($name)).field("volume_id", &self.volume_id).finish_non_exhaustive()
            }
        }
    )*};
}
debug_without_secrets!(NodeStageVolumeRequest, NodePublishVolumeRequest, NodeExpandVolumeRequest);
