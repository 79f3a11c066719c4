//! Which manifest file stands for which static pod. A bad file changes nothing, and each problem is told once.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::sync::Arc;

use keelet_model::document::Document;
use keelet_model::{Pod, Source, document};

use super::manifest::{NodeRules, Origin};
use super::{Update, manifest};
use crate::pod::relist::Relist;

pub enum Content {
    Read(io::Result<Vec<u8>>),
    /// Someone has it open and has written to it.
    BeingWritten,
}

#[derive(Default)]
struct File {
    digest: Option<u64>,
    /// From the last content that was good.
    pod: Option<Arc<Pod>>,
    problems: Vec<String>,
}

pub struct Catalog {
    node: NodeRules,
    hasher: RandomState,
    files: BTreeMap<String, File>,
    /// The file of each pod that runs, by the pod's namespace and name.
    owners: BTreeMap<String, String>,
    told: BTreeSet<String>,
}

impl Catalog {
    pub fn new(node: NodeRules, running: &Relist) -> Self {
        let owners = running.values().filter_map(|runtime_pod| {
            Some((format!("{}/{}", runtime_pod.namespace, runtime_pod.name), runtime_pod.manifest.clone()?))
        });
        Self {
            node,
            hasher: RandomState::new(),
            files: BTreeMap::new(),
            owners: owners.collect(),
            told: BTreeSet::new(),
        }
    }

    /// Takes all files that there are now. Returns the pods, and the warnings that are new.
    pub fn update(&mut self, found: impl IntoIterator<Item = (String, Content)>) -> (Update, Vec<String>) {
        let mut known = std::mem::take(&mut self.files);
        for (path, content) in found {
            let mut file = known.remove(&path).unwrap_or_default();
            if let Content::Read(bytes) = content {
                self.read(&path, bytes, &mut file);
            }
            self.files.insert(path, file);
        }
        let mut warnings: BTreeSet<String> = self.files.values().flat_map(|file| file.problems.clone()).collect();
        let pods = self.choose(&mut warnings);
        let unreadable =
            self.files.iter().filter(|(_, file)| file.pod.is_none()).map(|(path, _)| path.clone()).collect();
        let new = warnings.difference(&self.told).cloned().collect();
        self.told = warnings;
        (Update::All { source: Source::File, pods, unreadable }, new)
    }

    fn read(&self, path: &str, bytes: io::Result<Vec<u8>>, file: &mut File) {
        let digest = bytes.as_ref().ok().map(|bytes| self.hasher.hash_one(bytes));
        if digest.is_some() && digest == file.digest {
            return;
        }
        let read = bytes.map_err(document::Error::from).and_then(|bytes| Document::parse_with_nulls(&bytes));
        let origin = Origin { source: Source::File, location: path, node: &self.node };
        let to_pod = |Document { fields, warnings }| Ok((manifest::to_pod(fields, &origin)?, warnings));
        file.digest = digest;
        file.problems = match read.map_err(|error| error.to_string()).and_then(to_pod) {
            Ok(((pod, unknown), warnings)) => {
                file.pod = Some(Arc::new(pod));
                unknown.iter().map(ToString::to_string).chain(warnings).map(|one| format!("{path}: {one}")).collect()
            }
            Err(problem) => vec![format!("{path} is not a usable manifest, so its pod stays as it is: {problem}")],
        };
    }

    /// Of the files that name one pod, the one that runs wins. If none does, one with a manifest's extension wins.
    fn choose(&mut self, warnings: &mut BTreeSet<String>) -> Vec<Arc<Pod>> {
        let still_claims = |name: &String, file: &File| file.pod.as_ref().is_none_or(|pod| pod.to_string() == *name);
        self.owners.retain(|name, path| self.files.get(path).is_some_and(|file| still_claims(name, file)));
        let has_extension = |path: &str| {
            Path::new(path).extension().is_some_and(|found| ["yaml", "yml", "json"].iter().any(|known| found == *known))
        };
        let mut candidates: Vec<(&String, &Arc<Pod>)> =
            self.files.iter().filter_map(|(path, file)| Some((path, file.pod.as_ref()?))).collect();
        candidates.sort_by_key(|(path, pod)| (self.owners.get(&pod.to_string()) != Some(path), !has_extension(path)));

        let mut chosen: Vec<(&String, &Arc<Pod>)> = Vec::new();
        for (path, pod) in candidates {
            let by_name = self.owners.get(&pod.to_string()).filter(|owner| *owner != path);
            let by_uid = chosen.iter().find(|(_, other)| other.meta.uid == pod.meta.uid).map(|(owner, _)| *owner);
            if let Some(owner) = by_name.or(by_uid) {
                warnings.insert(format!(
                    "{owner} and {path} both describe the pod {pod}; the second is ignored, so move it away"
                ));
            } else {
                self.owners.insert(pod.to_string(), path.clone());
                chosen.push((path, pod));
            }
        }
        chosen.into_iter().map(|(_, pod)| pod.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::relist::RuntimePod;
    use crate::pod::sources::manifest::tests::{manifest, node};

    /// A file's text is an image name that stands for a whole manifest, or `!` for rubbish.
    fn update(catalog: &mut Catalog, files: &[(&str, &str)]) -> (Vec<String>, Vec<String>) {
        let text = |image: &str| {
            if image == "!" {
                "a: [".into()
            } else {
                manifest("p", &format!("containers: [{{name: c, image: {image}}}]"))
            }
        };
        let found = files.iter().map(|(path, image)| (path.to_string(), Content::Read(Ok(text(image).into()))));
        let (Update::All { pods, .. }, warnings) = catalog.update(found) else { unreachable!() };
        (pods.iter().map(|pod| pod.spec.containers[0].image.clone()).collect(), warnings)
    }

    #[test]
    fn a_bad_file_is_told_once_and_keeps_its_pod() {
        let mut catalog = Catalog::new(node(), &Relist::new());
        update(&mut catalog, &[("p.yaml", "one")]);
        let (images, warnings) = update(&mut catalog, &[("p.yaml", "!")]);
        assert!(images == ["one"] && warnings.len() == 1 && warnings[0].starts_with("p.yaml is not a usable manifest"));
        assert_eq!(update(&mut catalog, &[("p.yaml", "!")]), (vec!["one".into()], vec![]));
        assert_eq!(update(&mut catalog, &[("p.yaml", "two")]).0, ["two"]);
        assert_eq!(update(&mut catalog, &[]).0, [""; 0]);
    }

    #[test]
    fn of_two_files_the_running_one_stays() {
        let mut catalog = Catalog::new(node(), &Relist::new());
        assert_eq!(update(&mut catalog, &[("p.bak", "copy"), ("p.yaml", "real")]).0, ["real"]);
        let (images, warnings) = update(&mut catalog, &[("a.yaml", "late"), ("p.yaml", "edited")]);
        assert!(images == ["edited"] && warnings[0].starts_with("p.yaml and a.yaml both"), "{warnings:?}");
        assert_eq!(update(&mut catalog, &[("a.yaml", "late")]).0, ["late"]);
    }

    #[test]
    fn the_running_one_also_stays_across_a_restart_while_its_file_is_bad() {
        let mut runtime_pod = RuntimePod::default();
        runtime_pod.namespace = "default".into();
        runtime_pod.name = "p-n".into();
        runtime_pod.manifest = Some("z.yaml".into());
        let mut catalog = Catalog::new(node(), &[("uid".into(), runtime_pod)].into());
        assert_eq!(update(&mut catalog, &[("a.yaml", "copy"), ("z.yaml", "!")]).0, [""; 0]);
        assert_eq!(update(&mut catalog, &[("a.yaml", "copy"), ("z.yaml", "real")]).0, ["real"]);
    }
}
