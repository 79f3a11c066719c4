//! Registers the node: creates its Node, or reconciles the labels and annotations of the one that exists.

use std::collections::BTreeMap;

use http::StatusCode;
use k8s_openapi::api::core::v1;
use keelet_config::Config;
use keelet_host::machine::architecture;
use keelet_model::{Node, Taint, TaintEffect, document};
use serde_json::{Value, json};

use super::context::NodeContext;
use crate::client::{Error, resource_path};

const CONTROLLER_ATTACH_ANNOTATION: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
const PROVIDED_IP_ANNOTATION: &str = "alpha.kubernetes.io/provided-node-ip";
const CLOUD_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// The labels that are set anew at each start. All others are the operator's once the Node exists.
const RECONCILED_LABELS: [&str; 9] = [
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "node.kubernetes.io/instance-type",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

/// The labels of a new Node: the well-known ones, and those of `--node-labels`.
pub fn labels(config: &Config) -> BTreeMap<String, String> {
    let standard = [
        ("kubernetes.io/hostname", config.node_name.as_str()),
        ("kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", architecture()),
        ("beta.kubernetes.io/os", "linux"),
        ("beta.kubernetes.io/arch", architecture()),
    ];
    let standard = standard.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
    standard.chain(config.options.node_labels.clone()).collect()
}

/// Returns the Node, and whether it is new. Only a new one gets `status`.
pub async fn register(context: &NodeContext, status: &Value) -> Result<(Node, bool), Error> {
    let api = &context.api;
    let config = &context.config;
    match api.get::<Node>(&context.node_path()).await {
        Ok(node) => Ok((reconcile_existing(context, node).await?, false)),
        Err(error) if error.is(StatusCode::NOT_FOUND) && config.kubelet.register_node => {
            Ok((api.create(&resource_path::collection::<v1::Node>(), &new_node(config, status)).await?, true))
        }
        Err(error) => Err(error),
    }
}

/// Returns the Node with the labels and annotations that the node owns.
pub async fn reconcile_existing(context: &NodeContext, node: Node) -> Result<Node, Error> {
    let mut labels = labels(&context.config);
    labels.retain(|key, _| RECONCILED_LABELS.contains(&key.as_str()) || key.ends_with("kubernetes.io/os"));
    labels.retain(|key, value| node.meta.labels.get(key) != Some(value));
    let mut annotations = annotations(&context.config);
    annotations.retain(|key, value| node.meta.annotations.get(*key) != value.as_ref());
    if labels.is_empty() && annotations.is_empty() {
        return Ok(node);
    }
    let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
    context.api.patch(&format!("{}/status", context.node_path()), &patch).await
}

/// The annotations that the node owns. A value of `None` means that the annotation must be absent.
fn annotations(config: &Config) -> BTreeMap<&'static str, Option<String>> {
    let given = config.options.node_ip.iter().filter(|ip| !ip.is_unspecified());
    let given = given.map(ToString::to_string).collect::<Vec<_>>().join(",");
    BTreeMap::from([
        (CONTROLLER_ATTACH_ANNOTATION, config.kubelet.enable_controller_attach_detach.then(|| "true".into())),
        (PROVIDED_IP_ANNOTATION, (config.options.cloud_provider.is_some() && !given.is_empty()).then_some(given)),
    ])
}

fn new_node(config: &Config, status: &Value) -> Value {
    let mut taints = config.kubelet.register_with_taints.clone();
    if config.options.cloud_provider.is_some() && taints.iter().all(|taint| taint.key != CLOUD_TAINT) {
        taints.push(Taint { key: CLOUD_TAINT.into(), value: "true".into(), effect: TaintEffect::NoSchedule });
    }
    let mut node = json!({
        "metadata": {"name": config.node_name, "labels": labels(config), "annotations": annotations(config)},
        "spec": {"taints": taints, "providerID": config.kubelet.provider_id},
        "status": status,
    });
    document::drop_nulls(&mut node);
    node
}
