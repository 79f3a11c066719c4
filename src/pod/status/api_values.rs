//! Puts values into the form in which the API server stores them, so that a status equals its stored copy.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelet_model::{ResourceList, one_of_each_family};

/// The API server takes one address of each family, and counts `::ffff:10.0.0.1` as IPv4.
pub fn valid_ips(ips: &[IpAddr]) -> Vec<IpAddr> {
    let ips: Vec<IpAddr> = ips.iter().map(IpAddr::to_canonical).collect();
    one_of_each_family(&ips, ips.first())
}

/// Cuts a time to whole seconds, as the API server stores it.
pub fn time(instant: Timestamp) -> Time {
    Time(Timestamp::from_second(instant.as_second()).unwrap_or_default())
}

/// The API server omits an empty list.
pub fn unless_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}

/// The API server omits an empty map too.
pub fn quantities(list: &ResourceList) -> Option<BTreeMap<String, Quantity>> {
    let mut quantities = BTreeMap::new();
    quantities.extend(list.iter().map(|(name, quantity)| (name.clone(), Quantity(quantity.to_string()))));
    (!list.is_empty()).then_some(quantities)
}
