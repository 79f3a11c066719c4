//! Finding the node's volumes at the start: by their records, and without one by upstream's paths and files.

pub mod lost_data;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelet_host::files::names_in;
use keelet_host::mounts::Mount;
use keelet_host::{IoContext, mounts};
use keelet_model::{Csi, Flex, Local, Nfs, Storage};

use super::in_use::Answer;
use super::ledger::Found;
use crate::volume::layout::is_ephemeral;
use crate::volume::plugins::{csi, iscsi, rbd};
use crate::volume::record;
use crate::volume::record::{Notes, Record};
use crate::volume::spec::{CSI, ISCSI, LOCAL, NFS, RBD, Seat, Spec, escaped};

pub struct Finding {
    pub spec: Spec,
    pub seats: BTreeMap<Seat, Found>,
    pub notes: Notes,
}

#[derive(Default)]
pub struct Survey {
    /// By key.
    pub volumes: BTreeMap<String, Finding>,
    /// Mounts of volumes that could not be identified.
    pub strangers: Vec<PathBuf>,
    has_nameless_dirs: bool,
}

impl Survey {
    /// Only the Node knows how a portal was spelled, and whether a CSI volume is attached.
    pub fn needs_the_node(&self) -> bool {
        let is_in_doubt = |spec: &Spec| {
            spec.is_partial && spec.sole_pod.is_none() && matches!(spec.storage, Storage::Iscsi(_) | Storage::Csi(_))
        };
        self.has_nameless_dirs || !self.strangers.is_empty() || self.volumes.values().any(|one| is_in_doubt(&one.spec))
    }
}

/// Blocks, but never looks into a mounted volume.
pub fn survey(root: &Path, flex_dir: &Path, node: &Answer) -> io::Result<Survey> {
    let root = &std::fs::canonicalize(root).on("resolve", root)?;
    Surveyor::new(root, flex_dir, &mounts::table()?, node).finish()
}

struct Surveyor<'a> {
    root: &'a Path,
    flex_dir: &'a Path,
    mounts: BTreeMap<&'a Path, &'a Mount>,
    /// The unique names in the Node's status.
    listed: BTreeSet<&'a str>,
    survey: Survey,
}

impl<'a> Surveyor<'a> {
    fn new(root: &'a Path, flex_dir: &'a Path, mounts: &'a [Mount], node: &'a Answer) -> Self {
        let mounts = mounts.iter().map(|mount| (mount.point.as_path(), mount)).collect();
        let listed = node.in_use.iter().chain(node.attached.keys()).map(String::as_str).collect();
        Self { root, flex_dir, mounts, listed, survey: Survey::default() }
    }

    fn finish(mut self) -> io::Result<Survey> {
        self.read_records()?;
        self.read_node_dirs()?;
        for pod in names_in(&self.root.join("pods"))? {
            self.read_pod(&pod)?;
        }
        let blocks: Vec<Spec> = self.specs().filter(|spec| spec.is_block).cloned().collect();
        blocks.iter().try_for_each(|spec| self.read_handles(spec))?;
        self.survey.strangers = self.strangers();
        self.reserve_for_strangers();
        Ok(self.survey)
    }

    /// A pod's mount without a name may belong to any volume of its plugin that has no record.
    fn reserve_for_strangers(&mut self) {
        let pods = self.root.join("pods");
        for stranger in self.survey.strangers.iter().filter_map(|point| point.strip_prefix(&pods).ok()?.to_str()) {
            let [pod, _, plugin, name, ..] = stranger.split('/').collect::<Vec<_>>()[..] else { continue };
            for Finding { spec, seats, .. } in self.survey.volumes.values_mut() {
                if spec.is_partial && spec.sole_pod.is_none() && escaped(spec.plugin()) == plugin {
                    seats.entry(Seat { pod: pod.into(), name: name.into() }).or_insert(Found::Empty);
                }
            }
        }
    }

    fn specs(&self) -> impl Iterator<Item = &Spec> {
        self.survey.volumes.values().map(|found| &found.spec)
    }

    fn read_records(&mut self) -> io::Result<()> {
        for path in children(&record::dir(self.root))? {
            if path.extension().is_some_and(|extension| extension == "json")
                && let Some(Record { spec, seats, notes }) = record::load(&path)?
            {
                let key = spec.key();
                self.survey.volumes.insert(key.clone(), Finding { spec, seats: BTreeMap::new(), notes });
                seats.into_iter().for_each(|seat| self.add_seat(&key, seat));
            }
        }
        Ok(())
    }

    fn read_node_dirs(&mut self) -> io::Result<()> {
        let plugins = self.root.join("plugins");
        for (is_block, mode) in [(false, "mounts"), (true, "volumeDevices")] {
            for dir in children(&plugins.join(RBD).join(mode))? {
                let found = rbd::recognise(&dir, self.mounts.get(dir.as_path()).copied())?;
                self.add_dir(&dir, found.map(|storage| Spec { is_block, ..Spec::new(file_name(&dir), storage) }));
            }
            let ifaces = children(&plugins.join(ISCSI).join(if is_block { mode } else { "" }))?;
            for dir in grandchildren(ifaces.iter().filter(|dir| file_name(dir).starts_with("iface-")))? {
                let found = iscsi::recognise(&dir, &self.listed);
                self.add_dir(&dir, found.map(|storage| Spec { is_block, ..Spec::new(file_name(&dir), storage) }));
            }
            for dir in children(&plugins.join(if is_block { escaped(LOCAL) } else { LOCAL.into() }).join(mode))? {
                self.add_dir(
                    &dir,
                    Some(Spec { is_block, ..Spec::new(file_name(&dir), Storage::Local(Local::default())) }),
                );
            }
        }
        for (driver, dir) in flex_dirs(&plugins.join("kubernetes.io/flexvolume"), "")? {
            let flex = Storage::Flex(Flex { driver, ..Flex::default() });
            self.add_dir(&dir, Some(Spec { is_attachable: true, ..Spec::new(file_name(&dir), flex) }));
        }
        for dir in grandchildren(&children(&plugins.join(CSI))?)? {
            if dir.parent().is_some_and(|parent| file_name(parent) == "volumeDevices") {
                let found = csi::recognise(&dir.join("data")).map(|(csi, _)| self.csi_spec(file_name(&dir), csi));
                self.add_dir(&dir.join("dev"), found.map(|spec| Spec { is_block: true, ..spec }));
            } else if children(&dir)?.iter().any(|child| ["globalmount", csi::DATA_FILE].contains(&file_name(child))) {
                let found =
                    csi::recognise(&dir).map(|(csi, _)| csi).or_else(|| csi::recognise_staged(&dir, &self.listed));
                self.survey.has_nameless_dirs |= found.is_none();
                self.add_dir(&dir.join("globalmount"), found.map(|csi| self.csi_spec(file_name(&dir), csi)));
            }
        }
        Ok(())
    }

    fn csi_spec(&self, name: &str, csi: Csi) -> Spec {
        let spec = Spec::new(name, Storage::Csi(csi));
        Spec { is_attachable: self.listed.contains(spec.unique_name().as_str()), ..spec }
    }

    fn add_dir(&mut self, dir: &Path, found: Option<Spec>) {
        let is_known = self.specs().any(|spec| spec.sole_pod.is_none() && spec.node_dir(self.root) == dir);
        let Some(spec) = found.filter(|spec| !is_known && spec.node_dir(self.root) == dir) else { return };
        // A record that names another directory is from before the kubelet ran this node for a while.
        self.survey.volumes.remove(&spec.key());
        self.add(Spec { label: self.mounts.get(dir).and_then(|mount| label(mount)), ..spec });
    }

    fn add(&mut self, spec: Spec) -> String {
        let key = spec.key();
        let spec = Spec { is_partial: true, ..spec };
        let new = || Finding { spec, seats: BTreeMap::new(), notes: Notes::default() };
        self.survey.volumes.entry(key.clone()).or_insert_with(new);
        key
    }

    fn add_seat(&mut self, key: &str, seat: Seat) {
        let Some(Finding { spec, seats, .. }) = self.survey.volumes.get_mut(key) else { return };
        let mount = spec.mount_point(self.root, &seat);
        // A driver need not mount anything to serve a pod.
        let is_by_driver = matches!(spec.storage, Storage::Csi(_) | Storage::Flex(_));
        let found = if matches!(spec.plugin_dir(self.root, &seat.pod).try_exists(), Ok(false)) {
            Found::Abandoned
        } else if is_by_driver || self.mounts.contains_key(mount.as_path()) {
            Found::MaybeInUse
        } else {
            Found::Empty
        };
        seats.insert(seat, found);
    }

    fn read_pod(&mut self, pod: &str) -> io::Result<()> {
        let plugins = children(&self.root.join("pods").join(pod).join("volumes"))?;
        for dir in grandchildren(plugins.iter().filter(|dir| !is_ephemeral(file_name(dir))))? {
            let plugin = dir.parent().map_or("", file_name);
            let seat = Seat { pod: pod.into(), name: file_name(&dir).into() };
            let is_known = self.survey.volumes.values().any(|found| {
                found.seats.contains_key(&seat) && !found.spec.is_block && escaped(found.spec.plugin()) == plugin
            });
            if !is_known && let Some(spec) = self.identify(&dir, plugin, &seat) {
                let key = self.add(spec);
                self.add_seat(&key, seat);
            }
        }
        Ok(())
    }

    fn identify(&self, dir: &Path, plugin_dir: &str, seat: &Seat) -> Option<Spec> {
        let of_pod = |storage| Spec { sole_pod: Some(seat.pod.clone()), ..Spec::new(&seat.name, storage) };
        match plugin_dir.replace('~', "/").as_str() {
            plugin @ (RBD | ISCSI) => self.bound_from(dir, plugin),
            LOCAL => Some(Spec::new(&seat.name, Storage::Local(Local::default()))),
            NFS => Some(of_pod(Storage::Nfs(Nfs::default()))),
            CSI => match csi::recognise(dir) {
                Some((csi, csi::Lifecycle::Ephemeral)) => Some(of_pod(Storage::Csi(csi))),
                Some((csi, csi::Lifecycle::Persistent)) => Some(self.csi_spec(&seat.name, csi)),
                None => self.bound_from(&dir.join("mount"), CSI),
            },
            // One of upstream's own plugins, unless a driver has taken such a name.
            driver if driver.starts_with("kubernetes.io/") && !self.flex_dir.join(plugin_dir).exists() => None,
            driver => {
                let flex = Storage::Flex(Flex { driver: driver.into(), ..Flex::default() });
                let shared = self.survey.volumes.get(&Spec::new(&seat.name, flex.clone()).key());
                Some(shared.map_or_else(|| of_pod(flex), |found| found.spec.clone()))
            }
        }
    }

    /// The one volume whose mount for the node shows the same files as this mount.
    fn bound_from(&self, dir: &Path, plugin: &str) -> Option<Spec> {
        let bound = self.mounts.get(dir)?;
        let mut sources = self.specs().filter(|spec| {
            let source = self.mounts.get(spec.node_dir(self.root).as_path());
            spec.plugin() == plugin
                && source.is_some_and(|it| it.device == bound.device && bound.root.starts_with(&it.root))
        });
        sources.next().filter(|_| sources.next().is_none()).cloned()
    }

    /// Each pod that has a raw device has a file named by its UID, and a link named by the volume.
    fn read_handles(&mut self, spec: &Spec) -> io::Result<()> {
        let dir = spec.node_dir(self.root);
        let key = spec.key();
        let device = |path: &Path| path.metadata().ok().map(|facts| facts.rdev()).filter(|number| *number != 0);
        for pod in names_in(&dir)?.into_iter().filter(|name| !name.contains(".json")) {
            if self.survey.volumes.get(&key).is_some_and(|found| found.seats.keys().any(|seat| seat.pod == pod)) {
                continue;
            }
            let handle = device(&dir.join(&pod));
            let links = children(&spec.plugin_dir(self.root, &pod))?;
            let link = links.iter().find(|link| handle.is_some() && device(link) == handle);
            self.add_seat(&key, Seat { name: link.map_or(spec.name.as_str(), |link| file_name(link)).into(), pod });
        }
        Ok(())
    }

    fn strangers(&self) -> Vec<PathBuf> {
        let pods = self.root.join("pods");
        let plugins = self.root.join("plugins/kubernetes.io");
        let mut known = vec![plugins.join("csi/volumeDevices/staging"), plugins.join("csi/volumeDevices/publish")];
        for Finding { spec, seats, .. } in self.survey.volumes.values() {
            known.push(spec.node_dir(self.root));
            known.extend(seats.keys().map(|seat| spec.plugin_dir(self.root, &seat.pod).join(&seat.name)));
        }
        let is_of_a_volume = |point: &Path| match point.strip_prefix(&pods).map(|rest| rest.iter().collect::<Vec<_>>())
        {
            Ok(parts) => {
                matches!(parts[..], [_, dir, plugin, _, ..] if dir == "volumes" && !is_ephemeral(&plugin.to_string_lossy()))
            }
            Err(_) => point.strip_prefix(&plugins).is_ok_and(|rest| rest.iter().count() > 2),
        };
        let points = self.mounts.keys().filter(|point| is_of_a_volume(point));
        points.filter(|point| !known.iter().any(|dir| point.starts_with(dir))).map(PathBuf::from).collect()
    }
}

/// Each `DRIVER/mounts/VOLUME` with its driver, whose name may or may not have a vendor.
fn flex_dirs(dir: &Path, vendor: &str) -> io::Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for child in children(dir)? {
        let driver = format!("{vendor}{}", file_name(&child));
        found.extend(children(&child.join("mounts"))?.into_iter().map(|volume| (driver.clone(), volume)));
        if vendor.is_empty() && !child.join("mounts").exists() {
            found.extend(flex_dirs(&child, &format!("{driver}/"))?);
        }
    }
    Ok(found)
}

fn label(mount: &Mount) -> Option<String> {
    let rest = format!(",{}", mount.fs_options).split_once(",context=")?.1.to_owned();
    rest.strip_prefix('"').map_or(rest.split(',').next(), |quoted| quoted.split('"').next()).map(String::from)
}

/// A stray file where a directory belongs has no children.
fn children(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match names_in(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(Vec::new()),
        names => Ok(names?.into_iter().map(|name| dir.join(name)).collect()),
    }
}

fn grandchildren<'a>(dirs: impl IntoIterator<Item = &'a PathBuf>) -> io::Result<Vec<PathBuf>> {
    Ok(dirs.into_iter().map(|dir| children(dir)).collect::<io::Result<Vec<_>>>()?.concat())
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests;
