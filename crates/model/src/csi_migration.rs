//! Translates the old kinds of cloud volumes to the CSI drivers that serve them now.
//!
//! The attach/detach controller translates them too, and names a VolumeAttachment by the result. So each handle has to be
//! exactly the one that Kubernetes makes.

use serde::Deserialize;
use serde_json::Value;

use crate::{AccessMode, CsiVolumeSource, ObjectMeta, SecretReference};

/// The value of the CSINode's annotation `storage.alpha.kubernetes.io/migrated-plugins`.
pub const MIGRATED_PLUGINS: &str = "kubernetes.io/aws-ebs,kubernetes.io/azure-disk,kubernetes.io/azure-file,\
    kubernetes.io/cinder,kubernetes.io/gce-pd,kubernetes.io/portworx-volume,kubernetes.io/vsphere-volume";

const ZONE_LABELS: [&str; 2] = ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"];
const REGION_LABELS: [&str; 2] = ["failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"];

/// The API's fields that hold such a volume.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Kind {
    AwsElasticBlockStore,
    AzureDisk,
    AzureFile,
    Cinder,
    GcePersistentDisk,
    PortworxVolume,
    VsphereVolume,
}

/// A volume of one of the old kinds, in a pod or in a PersistentVolume.
#[derive(Clone, Debug, PartialEq)]
pub struct InTreeVolume {
    kind: Kind,
    fields: Value,
}

/// What stands in for a pod's own volume, which is served like a PersistentVolume.
pub struct InlineTranslation {
    /// The name of its directory.
    pub name: String,
    pub source: CsiVolumeSource,
    pub access_mode: AccessMode,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TranslationError {
    #[error("{0:?} is not the id of an EBS volume, such as aws://eu-west-1a/vol-0123")]
    EbsVolumeId(String),
    #[error("the zones {0:?} are not those of one region")]
    Zones(String),
    #[error("the CSI driver serves only Azure disks of the kind Managed, not {0}")]
    AzureDiskKind(String),
}

impl InTreeVolume {
    /// Returns `None` if the API's field `kind` is no such volume.
    pub(crate) fn from_kind(kind: &str, fields: &Value) -> Option<Self> {
        Some(Self { kind: Kind::deserialize(&Value::from(kind)).ok()?, fields: fields.clone() })
    }

    pub fn translate_inline(&self, volume_name: &str, namespace: &str) -> Result<InlineTranslation, TranslationError> {
        let source = self.translate(&ObjectMeta { name: volume_name.into(), ..ObjectMeta::default() }, namespace)?;
        let name = match self.kind {
            Kind::AzureDisk | Kind::AzureFile => source.volume_handle.clone(),
            Kind::GcePersistentDisk => format!("{}-{}", source.driver, self.text("pdName")),
            _ => format!("{}-{}", source.driver, source.volume_handle),
        };
        let access_mode = match self.kind {
            Kind::AzureFile => AccessMode::ReadWriteMany,
            Kind::GcePersistentDisk | Kind::PortworxVolume if source.read_only => AccessMode::ReadOnlyMany,
            _ => AccessMode::ReadWriteOnce,
        };
        Ok(InlineTranslation { name: name.replace('/', "~"), source, access_mode })
    }

    /// `meta` is the PersistentVolume's, and `namespace` that of its claim.
    pub(crate) fn translate(&self, meta: &ObjectMeta, namespace: &str) -> Result<CsiVolumeSource, TranslationError> {
        let source = |driver: &str, handle: &str, attributes: &[(&str, &str)]| CsiVolumeSource {
            driver: driver.into(),
            volume_handle: handle.into(),
            volume_attributes: attributes.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
            fs_type: self.text("fsType").into(),
            // The kubelet forgets this for Portworx, and so lets a pod write to a volume that it was not meant to.
            read_only: self.fields["readOnly"] == true,
            ..CsiVolumeSource::default()
        };
        let if_given = |attribute, field| self.fields[field].as_str().map(|value| (attribute, value));
        let annotation = |key: &str| meta.annotations.get(key).cloned();
        let partition = self.fields["partition"].as_i64().unwrap_or(0).to_string();
        Ok(match self.kind {
            Kind::AwsElasticBlockStore => {
                source("ebs.csi.aws.com", ebs_handle(self.text("volumeID"))?, &[("partition", &partition)])
            }
            Kind::Cinder => source("cinder.csi.openstack.org", self.text("volumeID"), &[]),
            Kind::GcePersistentDisk => {
                let handle = format!("projects/UNSPECIFIED/{}/disks/{}", gce_location(meta)?, self.text("pdName"));
                source("pd.csi.storage.gke.io", &handle, &[("partition", partition.trim_start_matches('0'))])
            }
            Kind::AzureDisk => {
                if let Some(kind) = self.fields["kind"].as_str().filter(|kind| !kind.eq_ignore_ascii_case("Managed")) {
                    return Err(TranslationError::AzureDiskKind(kind.into()));
                }
                let attributes =
                    [Some(("kind", "Managed")), if_given("cachingmode", "cachingMode"), if_given("fstype", "fsType")];
                source("disk.csi.azure.com", self.text("diskURI"), &Vec::from_iter(attributes.into_iter().flatten()))
            }
            Kind::AzureFile => {
                let secret = self.text("secretName");
                let account =
                    secret.split_once("azure-storage-account-").and_then(|(_, rest)| rest.rsplit_once("-secret"));
                let account =
                    account.map(|(account, _)| account).filter(|account| !account.is_empty()).unwrap_or(secret);
                let group = annotation("kubernetes.io/azure-file-resource-group").unwrap_or_default();
                let namespace = self.fields["secretNamespace"].as_str().unwrap_or(namespace);
                let share = self.text("shareName");
                let handle = [&group, account, share, &meta.name, namespace].join("#");
                CsiVolumeSource {
                    node_stage_secret_ref: Some(SecretReference { name: secret.into(), namespace: namespace.into() }),
                    ..source("file.csi.azure.com", &handle, &[("sharename", share)])
                }
            }
            Kind::VsphereVolume => {
                let policy = if_given("storagepolicyname", "storagePolicyName");
                source("csi.vsphere.vmware.com", self.text("volumePath"), policy.as_slice())
            }
            Kind::PortworxVolume => {
                let secret = annotation("openstorage.io/auth-secret-name")
                    .zip(annotation("openstorage.io/auth-secret-namespace"));
                let secret = secret.map(|(name, namespace)| SecretReference { name, namespace });
                CsiVolumeSource {
                    node_stage_secret_ref: secret.clone(),
                    node_publish_secret_ref: secret.clone(),
                    node_expand_secret_ref: secret,
                    ..source("pxd.portworx.com", self.text("volumeID"), &[])
                }
            }
        })
    }

    /// Returns the label that stands for `label` in a node affinity. The driver labels the Node, and new Nodes lack the
    /// beta labels.
    pub(crate) fn topology_label(&self, label: &str) -> Option<&'static str> {
        let [zone, region] = match self.kind {
            Kind::AwsElasticBlockStore => ["topology.ebs.csi.aws.com/zone", REGION_LABELS[1]],
            Kind::Cinder => ["topology.cinder.csi.openstack.org/zone", REGION_LABELS[1]],
            Kind::GcePersistentDisk => ["topology.gke.io/zone", REGION_LABELS[1]],
            Kind::VsphereVolume => ["topology.csi.vmware.com/zone", "topology.csi.vmware.com/region"],
            Kind::AzureDisk | Kind::AzureFile | Kind::PortworxVolume => return None,
        };
        ZONE_LABELS.contains(&label).then_some(zone).or(REGION_LABELS.contains(&label).then_some(region))
    }

    /// A GCE disk has either one writer or many readers, whatever its PersistentVolume claims.
    pub(crate) fn access_modes(&self, given: &[AccessMode]) -> Vec<AccessMode> {
        let may_write = given.iter().any(|mode| matches!(mode, AccessMode::ReadWriteOnce | AccessMode::ReadWriteMany));
        match self.kind {
            Kind::GcePersistentDisk if given.contains(&AccessMode::ReadOnlyMany) && !may_write => {
                vec![AccessMode::ReadOnlyMany]
            }
            Kind::GcePersistentDisk => vec![AccessMode::ReadWriteOnce],
            _ => given.into(),
        }
    }

    fn text(&self, field: &str) -> &str {
        self.fields[field].as_str().unwrap_or_default()
    }
}

fn ebs_handle(id: &str) -> Result<&str, TranslationError> {
    let Some(url) = id.strip_prefix("aws://") else { return Ok(id) };
    let handle = url.split_once('/').map(|(_zone, path)| path.trim_matches('/'));
    handle
        .filter(|handle| handle.starts_with("vol-") && !handle.contains('/'))
        .ok_or_else(|| TranslationError::EbsVolumeId(id.into()))
}

/// A disk that is replicated has its zones in one label, with two underscores between them.
fn gce_location(meta: &ObjectMeta) -> Result<String, TranslationError> {
    let label = ZONE_LABELS.iter().find_map(|key| meta.labels.get(*key).filter(|zones| !zones.is_empty()));
    let zones = label.map_or("UNSPECIFIED", String::as_str);
    if !zones.contains("__") {
        return Ok(format!("zones/{zones}"));
    }
    let mut regions = zones.split("__").map(|zone| Some(zone.rsplit_once('-')?.0));
    let region = regions.next().flatten().filter(|first| regions.all(|other| other == Some(first)));
    Ok(format!("regions/{}", region.ok_or_else(|| TranslationError::Zones(zones.into()))?))
}

#[cfg(test)]
mod tests {
    use crate::{PersistentVolume, PersistentVolumeSource, PluginVolumeSource, Pod, VolumeSource, document};

    fn persistent(metadata: &str, spec: &str) -> PersistentVolume {
        let text = format!("{{metadata: {{name: pv, {metadata}}}, spec: {{claimRef: {{namespace: ns}}, {spec}}}}}");
        serde_json::from_value(document::parse(text.as_bytes()).unwrap()).unwrap()
    }

    #[test]
    fn each_kind_gets_the_driver_and_the_handle_that_its_attachment_has() {
        let zones = |zones| format!("labels: {{topology.kubernetes.io/zone: {zones}}}");
        for (metadata, spec, wanted) in [
            (
                String::new(),
                "awsElasticBlockStore: {volumeID: 'aws://eu-west-1a/vol-1'}",
                "ebs.csi.aws.com vol-1 partition=0",
            ),
            (
                String::new(),
                "awsElasticBlockStore: {volumeID: 'aws://eu-west-1a/disk'}",
                "is not the id of an EBS volume",
            ),
            (String::new(), "cinder: {volumeID: abc}", "cinder.csi.openstack.org abc"),
            (
                zones("us-east1-b"),
                "gcePersistentDisk: {pdName: d, partition: 10}",
                "projects/UNSPECIFIED/zones/us-east1-b/disks/d partition=10",
            ),
            (
                zones("us-east1-b__us-east1-c"),
                "gcePersistentDisk: {pdName: d}",
                "projects/UNSPECIFIED/regions/us-east1/disks/d partition=",
            ),
            (zones("us-east1-b__us-west1-c"), "gcePersistentDisk: {pdName: d}", "not those of one region"),
            (
                String::new(),
                "azureDisk: {diskURI: /s/d, kind: Managed, cachingMode: None}",
                "disk.csi.azure.com /s/d cachingmode=None kind=Managed",
            ),
            (String::new(), "azureDisk: {diskURI: /s/d, kind: Shared}", "Managed, not Shared"),
            (
                String::new(),
                "azureFile: {secretName: azure-storage-account-a-secret, shareName: s}",
                "file.csi.azure.com #a#s#pv#ns sharename=s",
            ),
            (String::new(), "vsphereVolume: {volumePath: '[ds] a.vmdk'}", "csi.vsphere.vmware.com [ds] a.vmdk"),
            (String::new(), "portworxVolume: {volumeID: px}", "pxd.portworx.com px"),
        ] {
            let found = match persistent(&metadata, spec).spec.source() {
                Ok(PersistentVolumeSource::Plugin(storage)) => {
                    let PluginVolumeSource::Csi(csi) = *storage else { panic!("{spec}") };
                    let attributes = csi.volume_attributes.iter().map(|(key, value)| format!(" {key}={value}"));
                    format!("{} {}{}", csi.driver, csi.volume_handle, String::from_iter(attributes))
                }
                other => other.err().expect(spec).to_string(),
            };
            assert!(found.contains(wanted), "{spec}: {found}");
        }
    }

    #[test]
    fn an_old_zone_label_is_looked_up_under_the_drivers_own() {
        let term = "{key: failure-domain.beta.kubernetes.io/zone, operator: In, values: [a]}";
        let spec = format!(
            "cinder: {{}}, nodeAffinity: {{required: {{nodeSelectorTerms: [{{matchExpressions: [{term}]}}]}}}}"
        );
        let required = persistent("", &spec).spec.node_affinity.required.unwrap();
        let matches = |zone: &str| {
            required.matches("n", &[("topology.cinder.csi.openstack.org/zone".into(), zone.into())].into())
        };
        assert!(matches("a") && !matches("b"));
    }

    #[test]
    fn a_pods_own_volume_gets_a_name_that_is_one_directory() {
        let pod = Pod::sample("volumes: [{name: v, vsphereVolume: {volumePath: '[ds] ../a.vmdk'}}]");
        let VolumeSource::InTree(volume) = &pod.spec.volumes[0].source else { panic!("not translated") };
        assert_eq!(volume.translate_inline("v", "ns").unwrap().name, "csi.vsphere.vmware.com-[ds] ..~a.vmdk");
    }
}
