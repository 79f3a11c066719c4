//! The PodResources API, which tells monitors and network plugins which container has which devices, CPUs and memory.

use std::collections::{BTreeMap, BTreeSet};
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
use crate::resources::dra::{ClaimInfo, DraManager};
use crate::resources::memory::{Block, MemoryManager};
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

pub struct Lister {
    pub cpus: Arc<CpuManager>,
    pub memory: Arc<MemoryManager>,
    pub devices: Arc<DeviceManager>,
    pub claims: Arc<DraManager>,
    pub pods: PodStore,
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
    /// Starts to serve the API on the kubelet's socket under the root directory.
    pub fn serve(self, paths: &keelet_config::Paths) -> io::Result<()> {
        grpc_server::serve(&paths.root.join("pod-resources/kubelet.sock"), PodResourcesListerServer::new(self))
    }

    fn allocatable(&self) -> wire::AllocatableResourcesResponse {
        let allocations = self.devices.watch_state();
        let mut devices = Vec::new();
        for (resource, all) in &allocations.borrow().devices {
            let healthy = all.iter().filter(|(_, device)| device.is_healthy);
            devices.extend(healthy.map(|(id, device)| container_device(resource, id, &device.numa_nodes)));
        }
        wire::AllocatableResourcesResponse {
            devices,
            cpu_ids: cpu_ids(self.cpus.allocatable()),
            memory: self.memory.allocatable().into_iter().map(container_memory).collect(),
        }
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
            let claims = self.claims.watch_state();
            let claims = claims.borrow();
            let claim_names = BTreeSet::from_iter(pod.claims_of(container).into_iter().map(|used| used.claim_name));
            wire::ContainerResources {
                name: container.name.clone(),
                devices: nodes.iter().map(|((resource, id), nodes)| container_device(resource, id, nodes)).collect(),
                cpu_ids: cpu_ids(self.cpus.exclusive(uid, &container.name).unwrap_or_default()),
                memory: self.memory.blocks_of(uid, &container.name).into_iter().map(container_memory).collect(),
                dynamic_resources: claim_names
                    .into_iter()
                    .filter_map(|name| claims.claim_of(pod, name))
                    .map(dynamic_resource)
                    .collect(),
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

fn container_memory(block: Block) -> wire::ContainerMemory {
    let nodes = block.numa_affinity.iter().map(|&id| wire::NumaNode { id: id.into() }).collect();
    wire::ContainerMemory {
        memory_type: block.resource,
        size: block.size.unsigned_abs(),
        topology: Some(wire::TopologyInfo { nodes }),
    }
}

fn dynamic_resource(claim: &ClaimInfo) -> wire::DynamicResource {
    let resources = claim.devices_for("").map(|(driver, device)| wire::ClaimResource {
        cdi_devices: device.cdi_device_ids.iter().map(|id| wire::CdiDevice { name: id.clone() }).collect(),
        driver_name: driver.clone(),
        pool_name: device.pool_name.clone(),
        device_name: device.device_name.clone(),
        share_id: device.share_id.clone(),
    });
    wire::DynamicResource {
        claim_name: claim.name.clone(),
        claim_namespace: claim.namespace.clone(),
        claim_resources: resources.collect(),
    }
}
