//! Fails if files import each other in a circle, or if a folder of `src/` uses one that is not below it in the table
//! of `docs/architecture.md`. It runs in the repository's root.

mod modules;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::modules::Imports;

fn main() -> Result<()> {
    let mut imports = modules::imports_of("src".as_ref())?;
    let mut problems = layer_violations(&imports, &std::fs::read_to_string("docs/architecture.md")?);
    for entry in std::fs::read_dir("crates")? {
        imports.extend(modules::imports_of(&entry?.path().join("src"))?);
    }
    problems.extend(circles(&imports));
    ensure!(problems.is_empty(), "the imports break the rules of docs/architecture.md:\n{}", problems.join("\n"));
    Ok(())
}

fn layer_violations(imports: &Imports, architecture: &str) -> Vec<String> {
    let mut rows = BTreeMap::new();
    for (row, line) in architecture.lines().filter(|line| line.starts_with("| `src/")).enumerate() {
        let first_cell = line.split('|').nth(1).unwrap_or_default();
        rows.extend(first_cell.split('`').skip(1).step_by(2).map(|part| (PathBuf::from(part), row)));
    }
    let part_of = |file: &Path| rows.iter().find(|(part, _)| file.starts_with(part));
    let mut problems = Vec::new();
    for (file, used_files) in imports.iter().filter(|(file, _)| !file.ends_with("lib.rs")) {
        let Some((part, row)) = part_of(file) else {
            problems.push(format!("{} is in no row", file.display()));
            continue;
        };
        let is_upward =
            |used: &&PathBuf| part_of(used).is_some_and(|(other, other_row)| other != part && other_row <= row);
        let upward = used_files.iter().filter(is_upward);
        problems
            .extend(upward.map(|used| format!("{} uses {}, which is not below it", file.display(), used.display())));
    }
    problems
}

/// Names each import that lies on a circle.
fn circles(imports: &Imports) -> Vec<String> {
    let edges = imports.iter().flat_map(|(file, used_files)| used_files.iter().map(move |used| (file, used)));
    let on_circles = edges.filter(|(file, used)| reaches(imports, used, file));
    on_circles
        .map(|(file, used)| format!("{} uses {}, which leads back to it", file.display(), used.display()))
        .collect()
}

fn reaches(imports: &Imports, from: &Path, to: &Path) -> bool {
    let mut seen = BTreeSet::new();
    let mut pending = vec![from];
    while let Some(file) = pending.pop() {
        if seen.insert(file) {
            pending.extend(imports[file].iter().map(PathBuf::as_path));
        }
    }
    seen.contains(to)
}
