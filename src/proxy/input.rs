//! The messages that the sync loop receives.

use ipnet::IpNet;
use keelet_model::Node;
use tokio::sync::oneshot;

use super::error::ExplainError;
use super::model::{EndpointSlice, Explanation, LocalPods, NamespacedName, Service};
use crate::client::reflector::Page;

/// How many inputs may wait for the sync loop before their senders have to wait.
pub const QUEUE_LENGTH: usize = 512;

/// A change that an informer has seen, or a question from `keelet explain`.
pub enum Input {
    Services(Update<Service>),
    Slices(Update<EndpointSlice>),
    /// This node's Node, or `None` if it does not exist.
    Node(Option<Box<Node>>),
    /// The ranges of all ServiceCIDRs.
    ServiceCidrs(Vec<IpNet>),
    Pods(LocalPods),
    Explain(NamespacedName, oneshot::Sender<Result<Explanation, ExplainError>>),
}

/// A change to the objects of one kind.
pub enum Update<T> {
    /// A page of a list. With its last page, the list replaces all objects.
    Page(Page<(NamespacedName, T)>),
    /// One object. It is `None` if it was deleted, is malformed, or has nothing to route.
    One(NamespacedName, Option<T>),
}
