//! Whether the host has a kernel module or a program, found out without loading or running it. It blocks.

use std::path::Path;

use crate::files::read_text;

/// `sign` is a file that exists while the module is loaded or built in.
pub fn has_module(kernel: &str, name: &str, sign: &str) -> bool {
    let names =
        |file: &str| file.rsplit('/').next().is_some_and(|it| it.replace('-', "_").starts_with(&format!("{name}.ko")));
    let lists = |index| {
        let index = read_text(format!("/lib/modules/{kernel}/{index}")).unwrap_or_default();
        index.lines().filter_map(|line| line.split(':').next()).any(names)
    };
    Path::new(sign).exists() || lists("modules.dep") || lists("modules.builtin")
}

pub fn has_program(name: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}
