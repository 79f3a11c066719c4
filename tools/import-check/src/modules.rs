//! Reads a crate's modules, and finds the files whose items each one uses. Code for tests does not count.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree, Visibility};

/// The segments of a Rust path. A module's own starts below the crate's root.
type Segments = Vec<String>;
/// For each file, the files whose items it uses.
pub type Imports = BTreeMap<PathBuf, BTreeSet<PathBuf>>;

/// Glob imports can lead to each other.
const MAX_REEXPORTS: usize = 6;

#[derive(Default)]
struct Module {
    file: PathBuf,
    items: BTreeSet<String>,
    aliases: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    /// A re-export alone is no use of an item, and is not here.
    used: BTreeSet<Segments>,
}

enum Target {
    Module(Segments),
    ItemOf(Segments),
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

pub fn imports_of(source_dir: &Path) -> Result<Imports> {
    let mut modules = Crate::default();
    modules.read(Vec::new(), source_dir.join("lib.rs"), source_dir)?;
    let imports = modules.0.iter().map(|(name, module)| {
        let files = module.used.iter().filter_map(|path| match modules.resolve(name, path, MAX_REEXPORTS)? {
            Target::ItemOf(owner) if owner != *name => Some(modules.0[&owner].file.clone()),
            _ => None,
        });
        (module.file.clone(), files.collect())
    });
    Ok(imports.collect())
}

impl Crate {
    fn read(&mut self, name: Segments, file: PathBuf, dir: &Path) -> Result<()> {
        let text = std::fs::read_to_string(&file).with_context(|| file.display().to_string())?;
        let syntax = syn::parse_file(&text).with_context(|| file.display().to_string())?;
        let mut module = Module { file, ..Module::default() };
        for item in syntax.items {
            let tokens = item.to_token_stream();
            if is_for_tests(tokens.clone()) {
                continue;
            }
            match item {
                Item::Use(import) => module.add_import(&import.tree, Vec::new(), &import.vis),
                Item::Mod(child) if child.content.is_none() => {
                    let child_dir = dir.join(child.ident.to_string());
                    let child_file = Some(child_dir.join("mod.rs")).filter(|file| file.exists());
                    let child_file = child_file.unwrap_or_else(|| child_dir.with_extension("rs"));
                    self.read([name.clone(), vec![child.ident.to_string()]].concat(), child_file, &child_dir)?;
                }
                item => {
                    module.items.extend(name_of(&item));
                    collect_paths(tokens, &mut module.used);
                }
            }
        }
        self.0.insert(name, module);
        Ok(())
    }

    /// `None` for what is not of this crate.
    fn resolve(&self, from: &[String], path: &[String], reexports: usize) -> Option<Target> {
        let mut module = from.to_vec();
        for segment in path {
            match self.look_up(&module, segment, reexports)? {
                Target::Module(next) => module = next,
                item => return Some(item),
            }
        }
        Some(Target::Module(module))
    }

    fn look_up(&self, scope: &[String], name: &str, reexports: usize) -> Option<Target> {
        let module = self.0.get(scope)?;
        let child = [scope, &[name.to_owned()]].concat();
        let reexports = reexports.checked_sub(1)?;
        match name {
            "crate" => Some(Target::Module(Vec::new())),
            "self" => Some(Target::Module(scope.to_vec())),
            "super" => Some(Target::Module(scope.split_last()?.1.to_vec())),
            _ if self.0.contains_key(&child) => Some(Target::Module(child)),
            _ if module.items.contains(name) => Some(Target::ItemOf(scope.to_vec())),
            _ if module.aliases.contains_key(name) => self.resolve(scope, &module.aliases[name], reexports),
            _ => module
                .globs
                .iter()
                .find_map(|glob| self.resolve(scope, &[&glob[..], &[name.into()]].concat(), reexports)),
        }
    }
}

impl Module {
    fn add_import(&mut self, tree: &UseTree, mut path: Segments, visibility: &Visibility) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_import(&step.tree, path, visibility);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_import(tree, path.clone(), visibility));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        if matches!(visibility, Visibility::Inherited) {
            self.used.insert(path.clone());
        }
        self.aliases.extend(alias.or(path.last().cloned()).map(|alias| (alias, path)));
    }
}

fn is_for_tests(item: TokenStream) -> bool {
    item.into_iter().any(|token| {
        matches!(token, TokenTree::Group(attribute)
            if attribute.delimiter() == Delimiter::Bracket && attribute.stream().to_string() == "cfg (test)")
    })
}

fn name_of(item: &Item) -> Option<String> {
    let ident = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Mod(item) => &item.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        // A macro may declare an item, and its first word after `struct` is the name.
        Item::Macro(call) => {
            let words = call.mac.tokens.clone().into_iter().map(|token| token.to_string());
            return words.skip_while(|word| word != "struct").nth(1);
        }
        _ => return None,
    };
    Some(ident.to_string())
}

/// It reads tokens, so that it sees the arguments of macros too. A lone word in lower case is taken for a variable.
fn collect_paths(tokens: TokenStream, paths: &mut BTreeSet<Segments>) {
    let mut path = Segments::new();
    let mut colons = 0;
    for token in tokens.into_iter().map(Some).chain([None]) {
        match &token {
            Some(TokenTree::Punct(punct)) if punct.as_char() == ':' => {
                colons += 1;
                continue;
            }
            Some(TokenTree::Ident(word)) if colons == 2 => path.push(word.to_string()),
            _ => {
                let finished = std::mem::take(&mut path);
                if finished.len() > 1 || finished.iter().any(|word| word.starts_with(char::is_uppercase)) {
                    paths.insert(finished);
                }
                match token {
                    Some(TokenTree::Ident(word)) => path.push(word.to_string()),
                    Some(TokenTree::Group(group)) => collect_paths(group.stream(), paths),
                    _ => {}
                }
            }
        }
        colons = 0;
    }
}
