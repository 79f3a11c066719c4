//! The settings whose defaults differ between releases.

use serde_json::{Value, json};

use crate::{Config, Feature, MemoryReservationPolicy, Release};

impl Config {
    /// Returns the Kubernetes release that keelet behaves as.
    pub fn release(&self) -> Release {
        self.emulation.release()
    }

    /// Returns `failCgroupV1`, or its default in `release`.
    pub fn fails_on_cgroup_v1(&self, release: Release) -> bool {
        self.kubelet.fail_cgroup_v1.unwrap_or(release.cell("default", "failCgroupV1") == Some("true"))
    }

    /// Returns `memoryReservationPolicy` or its default, if the gate `MemoryQoS` is on.
    pub fn memory_qos(&self) -> Option<MemoryReservationPolicy> {
        let default = || serde_json::from_value(self.release().cell("default", "memoryReservationPolicy")?.into()).ok();
        self.is_enabled(Feature::MemoryQoS).then(|| self.kubelet.memory_reservation_policy.or_else(default))?
    }

    /// Returns the KubeletConfiguration as JSON. The values of `staticPodURLHeader` are masked, because they usually
    /// hold a credential.
    pub fn for_display(&self) -> Value {
        let mut fields = json!(self.kubelet);
        fields["failCgroupV1"] = self.fails_on_cgroup_v1(self.release()).into();
        for name in self.kubelet.static_pod_url_header.keys() {
            fields["staticPodURLHeader"][name] = json!(["<masked>"]);
        }
        keelet_model::document::drop_nulls(&mut fields);
        fields
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_follows_the_release_and_a_given_value_does_not() {
        let fails = |flags| Config::sample(flags).for_display()["failCgroupV1"].clone();
        let flags =
            ["--emulated-version=1.34", "--emulated-version=1.35", "--emulated-version=1.36 --fail-cgroupv1=false"];
        assert_eq!(flags.map(fails), [false, true, false]);

        let policy = |release| {
            Config::sample(&format!("--emulated-version={release} --feature-gates=MemoryQoS=true")).memory_qos()
        };
        assert_eq!(policy("1.35"), Some(MemoryReservationPolicy::HardReservation));
        assert_eq!(policy("1.36"), Some(MemoryReservationPolicy::None));
        assert_eq!(Config::sample("").memory_qos(), None);
    }
}
