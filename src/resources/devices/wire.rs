//! The messages, client and server that are generated from `proto/device_plugin.proto`.

include!(concat!(env!("OUT_DIR"), "/v1beta1.rs"));
