//! Tracks which manifest file describes which static pod. A bad file changes nothing, and each problem is logged once.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::sync::Arc;

use keelet_model::document::Document;
use keelet_model::{Pod, PodSource, document};

use super::manifest::{self, ManifestError, ManifestOrigin, StaticPodConfig};
use super::update::Update;
use crate::pod::relist::Relist;

/// What a scan has found of one file.
pub enum FileContent {
    Read(io::Result<Vec<u8>>),
    /// A process has written to the file and has not closed it yet.
    BeingWritten,
}

#[derive(Default)]
struct ManifestFile {
    hash: Option<u64>,
    /// The pod from the last content that was valid.
    pod: Option<Arc<Pod>>,
    problems: Vec<String>,
    is_unusable: bool,
}

/// The files under `staticPodPath` as of the last scan.
pub struct ManifestFiles {
    node: StaticPodConfig,
    hasher: RandomState,
    files: BTreeMap<String, ManifestFile>,
    /// The file of each pod that runs, keyed by the pod's namespace and name.
    owners: BTreeMap<String, String>,
    logged_warnings: BTreeSet<String>,
}

impl ManifestFiles {
    /// Takes the files of running pods from the first relist, so that a restart does not switch a pod to another file.
    pub fn new(node: StaticPodConfig, running: &Relist) -> Self {
        let owners = running.values().filter_map(|runtime_pod| {
            Some((format!("{}/{}", runtime_pod.namespace, runtime_pod.name), runtime_pod.manifest.clone()?))
        });
        Self {
            node,
            hasher: RandomState::new(),
            files: BTreeMap::new(),
            owners: owners.collect(),
            logged_warnings: BTreeSet::new(),
        }
    }

    /// Takes all files that exist now. Returns their pods, and the warnings that are new.
    pub fn update(&mut self, found: impl IntoIterator<Item = (String, FileContent)>) -> (Update, Vec<String>) {
        let mut known = std::mem::take(&mut self.files);
        for (path, content) in found {
            let mut file = known.remove(&path).unwrap_or_default();
            if let FileContent::Read(bytes) = content {
                self.read(&path, bytes, &mut file);
            }
            self.files.insert(path, file);
        }
        let mut warnings: BTreeSet<String> = self.files.values().flat_map(|file| file.problems.clone()).collect();
        let pods = self.choose(&mut warnings);
        let unreadable =
            self.files.iter().filter(|(_, file)| file.pod.is_none()).map(|(path, _)| path.clone()).collect();
        let new = warnings.difference(&self.logged_warnings).cloned().collect();
        self.logged_warnings = warnings;
        (Update::All { source: PodSource::File, pods, unreadable }, new)
    }

    /// Returns the problem of each file whose present content is no pod.
    pub fn unusable(&self) -> Vec<String> {
        self.files.values().filter(|file| file.is_unusable).flat_map(|file| file.problems.clone()).collect()
    }

    fn read(&self, path: &str, bytes: io::Result<Vec<u8>>, file: &mut ManifestFile) {
        let hash = bytes.as_ref().ok().map(|bytes| self.hasher.hash_one(bytes));
        if hash.is_some() && hash == file.hash {
            return;
        }
        let read = bytes.map_err(document::Error::from).and_then(|bytes| Document::parse_with_nulls(&bytes));
        let origin = ManifestOrigin { source: PodSource::File, location: path, node: &self.node };
        let to_pod = |Document { fields, warnings }| Ok((manifest::to_pod(fields, &origin)?, warnings));
        file.hash = hash;
        let outcome = read.map_err(ManifestError::from).and_then(to_pod);
        file.is_unusable = outcome.is_err();
        file.problems = match outcome {
            Ok(((pod, unknown), warnings)) => {
                file.pod = Some(Arc::new(pod));
                unknown.iter().map(ToString::to_string).chain(warnings).map(|one| format!("{path}: {one}")).collect()
            }
            Err(problem) => vec![format!("{path} is not a usable manifest, so its pod stays as it is: {problem}")],
        };
    }

    /// If several files describe one pod, the file of the running pod wins. Otherwise one with a manifest's extension
    /// wins.
    fn choose(&mut self, warnings: &mut BTreeSet<String>) -> Vec<Arc<Pod>> {
        let still_describes =
            |name: &String, file: &ManifestFile| file.pod.as_ref().is_none_or(|pod| pod.to_string() == *name);
        self.owners.retain(|name, path| self.files.get(path).is_some_and(|file| still_describes(name, file)));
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
    fn update(manifest_files: &mut ManifestFiles, files: &[(&str, &str)]) -> (Vec<String>, Vec<String>) {
        let text = |image: &str| {
            if image == "!" {
                "a: [".into()
            } else {
                manifest("p", &format!("containers: [{{name: c, image: {image}}}]"))
            }
        };
        let found = files.iter().map(|(path, image)| (path.to_string(), FileContent::Read(Ok(text(image).into()))));
        let (Update::All { pods, .. }, warnings) = manifest_files.update(found) else { unreachable!() };
        (pods.iter().map(|pod| pod.spec.containers[0].image.clone()).collect(), warnings)
    }

    #[test]
    fn a_bad_file_is_logged_once_and_keeps_its_pod() {
        let mut manifest_files = ManifestFiles::new(node(), &Relist::new());
        update(&mut manifest_files, &[("p.yaml", "one")]);
        let (images, warnings) = update(&mut manifest_files, &[("p.yaml", "!")]);
        assert!(images == ["one"] && warnings.len() == 1 && warnings[0].starts_with("p.yaml is not a usable manifest"));
        assert_eq!(update(&mut manifest_files, &[("p.yaml", "!")]), (vec!["one".into()], vec![]));
        assert_eq!(update(&mut manifest_files, &[("p.yaml", "two")]).0, ["two"]);
        assert_eq!(update(&mut manifest_files, &[]).0, [""; 0]);
    }

    #[test]
    fn of_two_files_the_running_one_stays() {
        let mut manifest_files = ManifestFiles::new(node(), &Relist::new());
        assert_eq!(update(&mut manifest_files, &[("p.bak", "copy"), ("p.yaml", "real")]).0, ["real"]);
        let (images, warnings) = update(&mut manifest_files, &[("a.yaml", "late"), ("p.yaml", "edited")]);
        assert!(images == ["edited"] && warnings[0].starts_with("p.yaml and a.yaml both"), "{warnings:?}");
        assert_eq!(update(&mut manifest_files, &[("a.yaml", "late")]).0, ["late"]);
    }

    #[test]
    fn the_running_one_also_stays_across_a_restart_while_its_file_is_bad() {
        let mut runtime_pod = RuntimePod::default();
        runtime_pod.namespace = "default".into();
        runtime_pod.name = "p-n".into();
        runtime_pod.manifest = Some("z.yaml".into());
        let mut manifest_files = ManifestFiles::new(node(), &[("uid".into(), runtime_pod)].into());
        assert_eq!(update(&mut manifest_files, &[("a.yaml", "copy"), ("z.yaml", "!")]).0, [""; 0]);
        assert_eq!(update(&mut manifest_files, &[("a.yaml", "copy"), ("z.yaml", "real")]).0, ["real"]);
    }
}
