//! Compiles `proto/` without protoc, and gives the program its layout.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    // The tests get the layout too, so that those of panics show whether unwinding still works.
    println!("cargo::rerun-if-changed=packaging/code-layout.ld");
    println!("cargo::rustc-link-arg=-T{}/packaging/code-layout.ld", std::env::var("CARGO_MANIFEST_DIR")?);
    let files =
        std::fs::read_dir("proto")?.map(|entry| entry.map(|file| file.path())).collect::<Result<Vec<_>, _>>()?;
    let descriptors = protox::compile(files, ["proto"])?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        // These hold passwords and Secrets, which `Debug` would print.
        .skip_debug([
            ".runtime.v1.AuthConfig",
            ".runtime.v1.KeyValue",
            ".csi.v1.NodeStageVolumeRequest",
            ".csi.v1.NodePublishVolumeRequest",
            ".csi.v1.NodeExpandVolumeRequest",
        ])
        .compile_fds(descriptors)?;
    Ok(())
}
