//! Compiles `proto/` without protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files =
        std::fs::read_dir("proto")?.map(|entry| entry.map(|file| file.path())).collect::<Result<Vec<_>, _>>()?;
    let descriptors = protox::compile(files, ["proto"])?;
    prost_build::Config::new()
        .btree_map(["."])
        // These hold passwords and Secrets, which `Debug` would print.
        .skip_debug([
            ".runtime.v1.Credentials",
            ".runtime.v1.Variable",
            ".csi.v1.Stage",
            ".csi.v1.Publish",
            ".csi.v1.Expand",
        ])
        .compile_fds(descriptors)?;
    Ok(())
}
