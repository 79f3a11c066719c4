//! The package.

use std::sync::LazyLock;

use crate::harness::*;

/// The .deb and the tarball.
static PACKAGES: LazyLock<Vec<String>> =
    LazyLock::new(|| sh(&format!("scripts/package {KEELET} $(mktemp -d)")).lines().map(Into::into).collect());

#[test]
fn the_package_and_the_tarball_hold_all_their_parts() {
    let (dir, [deb, tarball]) = (sh("mktemp -d"), [&PACKAGES[0], &PACKAGES[1]]);
    sh(&format!("cd {dir}; dpkg-deb -x {deb} .; mkdir usr/local; tar -xf {tarball} -C usr/local"));
    for prefix in ["/usr", "/usr/local"] {
        let inside = |script: &str| sh(&format!("cd {dir}{prefix}; {script}"));
        assert_eq!(inside("bin/keelet config --max-pods=3 | jq .maxPods"), "3");
        assert!(
            inside("cat lib/systemd/system/keelet.service").contains(&format!("\nExecStart={prefix}/bin/keelet $"))
        );
        assert!(inside("zcat share/man/man8/keelet.8.gz").contains(r"\-\-dynamic\-config\-dir"));
        let complete = "source share/bash-completion/completions/keelet; COMP_WORDS=(keelet --dyn); COMP_CWORD=1
            _keelet keelet --dyn keelet; echo $COMPREPLY";
        assert_eq!(inside(complete), "--dynamic-config-dir");
        inside(
            "ls share/{zsh/*/_keelet,fish/*/keelet.fish,keelet/dynamic-config-{rbac,example}.yaml,doc/keelet/install.md}",
        );
    }
}
