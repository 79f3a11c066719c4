//! The generated messages and clients of the DRA protocols.

pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/k8s.io.kubelet.pkg.apis.dra.v1.rs"));
}

pub mod v1beta1 {
    include!(concat!(env!("OUT_DIR"), "/k8s.io.kubelet.pkg.apis.dra.v1beta1.rs"));
}

pub mod health {
    include!(concat!(env!("OUT_DIR"), "/v1alpha1.rs"));
}
