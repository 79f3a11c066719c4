//! Compiles `proto/` without protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["cri.proto", "health.proto"], ["proto"])?;
    prost_build::Config::new()
        .btree_map(["."])
        // These hold passwords and Secrets, which `Debug` would print.
        .skip_debug([".runtime.v1.Credentials", ".runtime.v1.Variable"])
        .compile_fds(descriptors)?;
    Ok(())
}
