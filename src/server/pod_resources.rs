//! The PodResources API, which tells monitors and network plugins who has which devices and CPUs.

use std::collections::BTreeMap;
use std::future::ready;
use std::io;
use std::sync::Arc;

use axum::Router;
use keelet_host::machine::cpus::CpuSet;
use keelet_model::{Pod, Role};
use tonic::Status;

use crate::pod::{PodStore, Stage};
use crate::resources::CpuManager;
use crate::resources::devices::DeviceManager;
use crate::transport::grpc_server;
use crate::transport::grpc_server::method;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/podresources.rs"));
}

pub fn serve(
    paths: &keelet_config::Paths,
    cpus: Arc<CpuManager>,
    devices: Arc<DeviceManager>,
    pods: PodStore,
) -> io::Result<()> {
    let socket = paths.root.join("pod-resources/kubelet.sock");
    let lister = Arc::new(Lister { cpus, devices, pods });
    let for_list = lister.clone();
    let for_get = lister.clone();
    let routes = Router::new()
        .route("/v1.PodResourcesLister/List", method(move |_: wire::Nothing| for_list.clone().list()))
        .route("/v1.PodResourcesLister/Get", method(move |name| for_get.clone().get(name)))
        .route(
            "/v1.PodResourcesLister/GetAllocatableResources",
            method(move |_: wire::Nothing| ready(Ok(lister.allocatable()))),
        );
    grpc_server::serve(&socket, routes)
}

struct Lister {
    cpus: Arc<CpuManager>,
    devices: Arc<DeviceManager>,
    pods: PodStore,
}

impl Lister {
    async fn list(self: Arc<Self>) -> Result<wire::Pods, Status> {
        self.pods.await_all().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let live = self.pods.all().into_iter().filter(|listing| listing.stage == Stage::Live);
        Ok(wire::Pods { all: live.map(|listing| self.describe(&listing.pod)).collect() })
    }

    async fn get(self: Arc<Self>, wire::PodName { name, namespace }: wire::PodName) -> Result<wire::OnePod, Status> {
        let found = self
            .pods
            .find_once_read(&namespace, &name)
            .await
            .ok_or_else(|| Status::unknown(format!("pod {name} in namespace {namespace} not found")))?;
        Ok(wire::OnePod { pod: Some(self.describe(&found.pod)) })
    }

    fn allocatable(&self) -> wire::Allocatable {
        let ledger = self.devices.ledger();
        let mut devices = Vec::new();
        for (resource, all) in &ledger.borrow().devices {
            let healthy = all.iter().filter(|(_, device)| device.is_healthy);
            devices.extend(healthy.map(|(id, device)| entry(resource, id, &device.numa_nodes)));
        }
        wire::Allocatable { devices, cpus: ids(self.cpus.allocatable()) }
    }

    fn describe(&self, pod: &Pod) -> wire::Pod {
        let ledger = self.devices.ledger();
        let uid = &pod.meta.uid;
        let lasting = pod.containers().filter(|(role, _)| matches!(role, Role::Main | Role::Sidecar));
        let containers = lasting.map(|(_, container)| {
            let ledger = ledger.borrow();
            let mut nodes = BTreeMap::<_, Vec<i64>>::new();
            for grant in ledger.grants.iter().filter(|grant| grant.uid == *uid && grant.container == container.name) {
                for (node, id) in
                    grant.by_numa_node.iter().flat_map(|(node, ids)| ids.iter().map(move |id| (*node, id)))
                {
                    nodes.entry((&grant.resource, id)).or_default().extend((node >= 0).then_some(node));
                }
            }
            wire::Container {
                name: container.name.clone(),
                devices: nodes.iter().map(|((resource, id), nodes)| entry(resource, id, nodes)).collect(),
                cpus: ids(self.cpus.exclusive(uid, &container.name).unwrap_or_default()),
            }
        });
        wire::Pod {
            name: pod.meta.name.clone(),
            namespace: pod.meta.namespace.clone(),
            containers: containers.collect(),
        }
    }
}

fn entry(resource: &str, id: &str, numa_nodes: &[i64]) -> wire::Devices {
    let nodes: Vec<_> = numa_nodes.iter().map(|&id| wire::topology::Node { id }).collect();
    wire::Devices {
        resource: resource.into(),
        ids: vec![id.into()],
        topology: (!nodes.is_empty()).then_some(wire::Topology { nodes }),
    }
}

fn ids(cpus: CpuSet) -> Vec<i64> {
    cpus.0.into_iter().map(i64::from).collect()
}
