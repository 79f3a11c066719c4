//! Finds out whether the host has a kernel module, without loading it.

use std::path::Path;

use crate::files::read_text;

/// Whether a module is loaded, built in, or installed for the release `kernel`. `marker_file` is a file that exists
/// while the module is loaded or built in.
pub fn has_module(kernel: &str, name: &str, marker_file: &str) -> bool {
    let is_module_file = |file: &str| {
        file.rsplit('/').next().is_some_and(|file_name| file_name.replace('-', "_").starts_with(&format!("{name}.ko")))
    };
    let is_listed_in = |index| {
        let index = read_text(format!("/lib/modules/{kernel}/{index}")).unwrap_or_default();
        index.lines().filter_map(|line| line.split(':').next()).any(is_module_file)
    };
    Path::new(marker_file).exists() || is_listed_in("modules.dep") || is_listed_in("modules.builtin")
}
