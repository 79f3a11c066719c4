//! The PodResources API, which tells monitors and network plugins which container has which devices and CPUs.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use keelet_host::machine::cpus::CpuSet;
use keelet_model::{ContainerType, Pod};
use tonic::{Request, Response, Status};

use self::wire::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};
use crate::metrics::Counter;
use crate::pod::{PodStore, Stage};
use crate::resources::CpuManager;
use crate::resources::devices::DeviceManager;
use crate::transport::grpc_server;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/v1.rs"));
}

static REQUESTS: Counter =
    counter("kubelet_pod_resources_endpoint_requests_total", "All calls of the PodResources API");
static LISTS: Counter = counter("kubelet_pod_resources_endpoint_requests_list", "Calls of List");
static LIST_ERRORS: Counter = counter("kubelet_pod_resources_endpoint_errors_list", "Failed calls of List");
static GETS: Counter = counter("kubelet_pod_resources_endpoint_requests_get", "Calls of Get");
static GET_ERRORS: Counter = counter("kubelet_pod_resources_endpoint_errors_get", "Failed calls of Get");
static GET_ALLOCATABLES: Counter =
    counter("kubelet_pod_resources_endpoint_requests_get_allocatable", "Calls of GetAllocatableResources");

const fn counter(name: &'static str, help: &'static str) -> Counter {
    Counter::new(name, help, &["server_api_version"])
}

fn count(counters: &[&Counter]) {
    counters.iter().for_each(|counter| counter.with(&["v1"]).inc());
}

/// Starts to serve the API on the kubelet's socket under the root directory.
pub fn serve(
    paths: &keelet_config::Paths,
    cpus: Arc<CpuManager>,
    devices: Arc<DeviceManager>,
    pods: PodStore,
) -> io::Result<()> {
    let socket = paths.root.join("pod-resources/kubelet.sock");
    let server = PodResourcesListerServer::new(Lister { cpus, devices, pods });
    grpc_server::serve(&socket, server)
}

struct Lister {
    cpus: Arc<CpuManager>,
    devices: Arc<DeviceManager>,
    pods: PodStore,
}

#[tonic::async_trait]
impl PodResourcesLister for Lister {
    async fn list(
        &self,
        _: Request<wire::ListPodResourcesRequest>,
    ) -> Result<Response<wire::ListPodResourcesResponse>, Status> {
        count(&[&REQUESTS, &LISTS]);
        let outcome = self.pods.wait_for_all_pods().await.inspect_err(|_| count(&[&LIST_ERRORS]));
        outcome.map_err(|error| Status::unavailable(error.to_string()))?;
        let live = self.pods.all().into_iter().filter(|snapshot| snapshot.stage == Stage::Live);
        let pod_resources = live.map(|snapshot| self.resources_of(&snapshot.pod)).collect();
        Ok(Response::new(wire::ListPodResourcesResponse { pod_resources }))
    }

    async fn get(
        &self,
        request: Request<wire::GetPodResourcesRequest>,
    ) -> Result<Response<wire::GetPodResourcesResponse>, Status> {
        let wire::GetPodResourcesRequest { pod_name, pod_namespace } = request.into_inner();
        count(&[&REQUESTS, &GETS]);
        let not_found = || {
            count(&[&GET_ERRORS]);
            Status::unknown(format!("pod {pod_name} in namespace {pod_namespace} not found"))
        };
        let snapshot = self.pods.find_or_wait(&pod_namespace, &pod_name).await.ok_or_else(not_found)?;
        Ok(Response::new(wire::GetPodResourcesResponse { pod_resources: Some(self.resources_of(&snapshot.pod)) }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<wire::AllocatableResourcesRequest>,
    ) -> Result<Response<wire::AllocatableResourcesResponse>, Status> {
        count(&[&REQUESTS, &GET_ALLOCATABLES]);
        Ok(Response::new(self.allocatable()))
    }
}

impl Lister {
    fn allocatable(&self) -> wire::AllocatableResourcesResponse {
        let allocations = self.devices.watch_state();
        let mut devices = Vec::new();
        for (resource, all) in &allocations.borrow().devices {
            let healthy = all.iter().filter(|(_, device)| device.is_healthy);
            devices.extend(healthy.map(|(id, device)| container_device(resource, id, &device.numa_nodes)));
        }
        wire::AllocatableResourcesResponse { devices, cpu_ids: cpu_ids(self.cpus.allocatable()) }
    }

    /// Leaves out init containers that run to completion, and ephemeral ones.
    fn resources_of(&self, pod: &Pod) -> wire::PodResources {
        let allocations = self.devices.watch_state();
        let uid = &pod.meta.uid;
        let long_running =
            pod.containers().filter(|(role, _)| matches!(role, ContainerType::Main | ContainerType::Sidecar));
        let containers = long_running.map(|(_, container)| {
            let allocations = allocations.borrow();
            let mut nodes = BTreeMap::<_, Vec<i64>>::new();
            for allocation in allocations
                .allocations
                .iter()
                .filter(|allocation| allocation.uid == *uid && allocation.container == container.name)
            {
                for (node, id) in
                    allocation.by_numa_node.iter().flat_map(|(node, ids)| ids.iter().map(move |id| (*node, id)))
                {
                    // A negative node means that the device has no NUMA affinity.
                    nodes.entry((&allocation.resource, id)).or_default().extend((node >= 0).then_some(node));
                }
            }
            wire::ContainerResources {
                name: container.name.clone(),
                devices: nodes.iter().map(|((resource, id), nodes)| container_device(resource, id, nodes)).collect(),
                cpu_ids: cpu_ids(self.cpus.exclusive(uid, &container.name).unwrap_or_default()),
            }
        });
        wire::PodResources {
            name: pod.meta.name.clone(),
            namespace: pod.meta.namespace.clone(),
            containers: containers.collect(),
        }
    }
}

fn container_device(resource: &str, id: &str, numa_nodes: &[i64]) -> wire::ContainerDevices {
    let nodes: Vec<_> = numa_nodes.iter().map(|&id| wire::NumaNode { id }).collect();
    wire::ContainerDevices {
        resource_name: resource.into(),
        device_ids: vec![id.into()],
        topology: (!nodes.is_empty()).then_some(wire::TopologyInfo { nodes }),
    }
}

fn cpu_ids(cpus: CpuSet) -> Vec<i64> {
    cpus.0.into_iter().map(i64::from).collect()
}
