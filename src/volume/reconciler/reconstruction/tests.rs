//! Reconstruction from sample root directories and mount tables.

use keelet_host::files;

use super::*;
use crate::volume::spec::sha256_hex;

/// Scans a root that has these directories, files (`PATH=TEXT`) and mounts (`PATH@DEVICE`).
fn scan(entries: &[&str], in_use: &[&str], record: Option<Record>) -> (Vec<String>, usize) {
    let scratch = tempfile::tempdir().unwrap();
    let mut mounts = Vec::new();
    let root = scratch.path();
    for entry in entries {
        let path = root.join(entry.split(['=', '@']).next().unwrap());
        files::make_dirs(if entry.contains('=') { path.parent().unwrap() } else { &path }, 0o750).unwrap();
        if let Some((_, text)) = entry.split_once('=') {
            files::write(&path, text.as_bytes(), 0o600).unwrap();
        }
        mounts.extend(entry.split_once('@').map(|(_, it)| Mount {
            point: path,
            device: it.into(),
            ..Mount::default()
        }));
    }
    if let Some(stored) = record {
        record::save(&record::path(root, &stored.spec.key(), "json"), &stored).unwrap();
    }
    let mut node = NodeVolumeStatus::default();
    node.in_use = in_use.iter().map(|name| name.to_string()).collect();
    let scanned = Scanner::new(root, root, &mounts, &node).finish().unwrap();
    let lines = scanned.volumes.values().map(|ReconstructedVolume { spec, pod_volumes, .. }| {
        let pod_volumes =
            pod_volumes.iter().map(|(pod_volume, found)| format!(" {}:{found:?}", pod_volume.pod)).collect::<String>();
        format!("{}{}{pod_volumes}", spec.unique_name(), if spec.is_attachable { "*" } else { "" })
    });
    (lines.collect(), scanned.unidentified_mounts.len())
}

#[test]
fn the_kubelets_volumes_are_found_under_their_names() {
    let entries = [
        "plugins/kubernetes.io/iscsi/iface-default/my-san:3260-iqn.a-b:c-lun-1@8:0",
        "pods/a/volumes/kubernetes.io~iscsi/v@8:0",
        "pods/b/volumes/kubernetes.io~iscsi/w@8:0",
        "plugins/kubernetes.io/iscsi/volumeDevices/iface-default/[::1]:3260-iqn.x-lun-2/b=",
        "pods/b/volumeDevices/kubernetes.io~iscsi",
        "plugins/kubernetes.io/rbd/mounts/pool-image-one",
        "plugins/kubernetes.io/flexvolume/acme/san/mounts/pv@9:0",
        "pods/a/volumes/acme~san/pv@9:0",
        "pods/a/volumes/acme~nas/v@0:1",
        "pods/a/volumes/kubernetes.io~nfs/v",
        "pods/a/volumes/kubernetes.io~local-volume/pv@1:0",
        "pods/a/volumes/kubernetes.io~secret/s@0:2",
        r#"pods/a/volumes/kubernetes.io~csi/pv/vol_data.json={"driverName":"d","volumeHandle":"h"}"#,
        r#"pods/a/volumes/kubernetes.io~csi/i/vol_data.json={"driverName":"d","volumeHandle":"x","volumeLifecycleMode":"Ephemeral"}"#,
        "pods/stray=",
    ];
    let expected = [
        "acme/nas/a-v a:MaybeInUse",
        "acme/san/pv* a:MaybeInUse",
        "kubernetes.io/csi/a-i a:MaybeInUse",
        "kubernetes.io/csi/d^h* a:MaybeInUse",
        "kubernetes.io/iscsi/[::1]:3260:iqn.x:2* b:NotMounted",
        "kubernetes.io/iscsi/my-san:iqn.a-b:c:1* a:MaybeInUse b:MaybeInUse",
        "kubernetes.io/local-volume/pv a:MaybeInUse",
        "kubernetes.io/nfs/a-v a:NotMounted",
        "kubernetes.io/rbd/pool:one*",
    ];
    let in_use = ["kubernetes.io/iscsi/my-san:iqn.a-b:c:1", "kubernetes.io/csi/d^h"];
    assert_eq!(scan(&entries, &in_use, None), (expected.map(String::from).into(), 0));
}

#[test]
fn a_record_and_its_directories_make_one_volume() {
    let pod_volumes = ["a", "gone"].map(|pod| PodVolume { pod: pod.into(), name: "v".into() }).into();
    let record = Record {
        spec: VolumeSpec::sample("v", "rbd: {pool: a-image-b, image: c}"),
        pod_volumes,
        plugin_data: PluginData::default(),
    };
    let entries = ["plugins/kubernetes.io/rbd/mounts/a-image-b-image-c@7:0", "pods/a/volumes/kubernetes.io~rbd/v@7:0"];
    let expected = vec!["kubernetes.io/rbd/a-image-b:c* a:MaybeInUse gone:Orphaned".into()];
    assert_eq!(scan(&entries, &[], Some(record)), (expected, 0));
}

#[test]
fn a_mount_without_a_name_is_unidentified() {
    let staged = format!("plugins/kubernetes.io/csi/d/{}/globalmount@5:0", sha256_hex("h"));
    let entries = [&staged, "pods/a/volumes/kubernetes.io~csi/pv/mount@5:0", "pods/a/volumes/kubernetes.io~fc/v@6:0"];
    assert_eq!(scan(&entries, &[], None), (vec![], 3));
    let named = vec!["kubernetes.io/csi/d^h* a:MaybeInUse".into()];
    assert_eq!(scan(&entries, &["kubernetes.io/csi/d^h"], None), (named, 1));
    let unlike = [&staged, "pods/a/volumes/kubernetes.io~csi/pv/mount@9:9"];
    assert_eq!(
        scan(&unlike, &["kubernetes.io/csi/d^h"], None),
        (vec!["kubernetes.io/csi/d^h* a:NotMounted".into()], 1)
    );
}

#[test]
fn a_label_is_read_from_the_mount() {
    let read = |options: &str| selinux_label_of(&Mount { fs_options: options.into(), ..Mount::default() });
    assert_eq!(read("rw,context=\"u:r:t:s0:c1,c2\",noatime").as_deref(), Some("u:r:t:s0:c1,c2"));
    assert_eq!((read("rw,context=u:r:t:s0,noatime").as_deref(), read("rw,fscontext=u")), (Some("u:r:t:s0"), None));
}
