//! The types of the Summary API, `stats/v1alpha1`. A figure that is not known is left out.

use serde::Serialize;

use crate::resources::PsiData;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStats<'a> {
    pub node_name: &'a str,
    pub system_containers: Vec<ContainerStats<'a>>,
    #[serde(flatten)]
    pub usage: Option<Usage<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkStats<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fs: Option<FsStats<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<RuntimeStats<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rlimit: Option<RlimitStats<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuntimeStats<'a> {
    pub image_fs: FsStats<'a>,
    pub container_fs: FsStats<'a>,
}

#[derive(Serialize)]
pub struct RlimitStats<'a> {
    pub time: &'a str,
    pub maxpid: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub curproc: Option<i64>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStats<'a> {
    pub pod_ref: PodReference<'a>,
    #[serde(flatten)]
    pub usage: Option<Usage<'a>>,
    pub containers: Vec<ContainerStats<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkStats<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Vec<VolumeStats<'a>>>,
    #[serde(rename = "ephemeral-storage", skip_serializing_if = "Option::is_none")]
    pub ephemeral_storage: Option<FsStats<'a>>,
    #[serde(rename = "process_stats", skip_serializing_if = "Option::is_none")]
    pub process_stats: Option<ProcessStats>,
}

#[derive(Default, Serialize)]
pub struct PodReference<'a> {
    pub name: &'a str,
    pub namespace: &'a str,
    pub uid: &'a str,
}

#[derive(Serialize)]
pub struct ProcessStats {
    pub process_count: usize,
}

#[derive(Serialize)]
pub struct ContainerStats<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub usage: Usage<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rootfs: Option<FsStats<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logs: Option<FsStats<'a>>,
}

/// The fields that the node, a pod and a container have alike.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage<'a> {
    pub start_time: String,
    pub cpu: CpuStats<'a>,
    pub memory: MemoryStats<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<SwapStats<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub io: Option<IoStats<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CpuStats<'a> {
    pub time: &'a str,
    pub usage_nano_cores: i64,
    pub usage_core_nano_seconds: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub psi: Option<PsiStats>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryStats<'a> {
    pub time: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_bytes: Option<i64>,
    pub usage_bytes: i64,
    pub working_set_bytes: i64,
    pub rss_bytes: i64,
    pub page_faults: i64,
    pub major_page_faults: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub psi: Option<PsiStats>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SwapStats<'a> {
    pub time: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap_available_bytes: Option<i64>,
    pub swap_usage_bytes: i64,
}

#[derive(Serialize)]
pub struct IoStats<'a> {
    pub time: &'a str,
    pub psi: PsiStats,
}

#[derive(Serialize)]
pub struct PsiStats {
    pub some: PsiData,
    pub full: PsiData,
}

/// The figures of `eth0`, the default interface, are repeated at the top level.
#[derive(Serialize)]
pub struct NetworkStats<'a> {
    pub time: &'a str,
    #[serde(flatten)]
    pub default: InterfaceStats,
    pub interfaces: Vec<InterfaceStats>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceStats {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rx_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rx_errors: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tx_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tx_errors: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeStats<'a> {
    pub name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pvc_ref: Option<PvcReference<'a>>,
    #[serde(flatten)]
    pub fs: FsStats<'a>,
}

#[derive(Serialize)]
pub struct PvcReference<'a> {
    pub name: &'a str,
    pub namespace: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FsStats<'a> {
    pub time: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_bytes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_bytes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_bytes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inodes_free: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inodes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inodes_used: Option<i64>,
}
