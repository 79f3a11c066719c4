//! The hash in the names of iptables and nftables chains.

/// The start of a name's SHA-256 in base 32, which kube-proxy's chain names contain.
pub fn short_hash(name: &str, length: usize) -> String {
    let mut text =
        data_encoding::BASE32.encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, name.as_bytes()).as_ref());
    text.truncate(length);
    text
}
