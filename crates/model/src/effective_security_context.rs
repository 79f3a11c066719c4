//! Combines the security contexts of a pod and its containers.

use crate::{Container, Pod, SecurityContext, SecurityProfile};

const APPARMOR_ANNOTATION_PREFIX: &str = "container.apparmor.security.beta.kubernetes.io/";

impl Pod {
    /// Returns a container's security context, with unset fields taken from the pod's. The deprecated AppArmor
    /// annotation ranks between the two.
    pub fn effective_security_context(&self, container: &Container) -> SecurityContext {
        let pod = &self.spec.security_context;
        let own = container.security_context.clone();
        let annotated = self.meta.annotations.get(&format!("{APPARMOR_ANNOTATION_PREFIX}{}", container.name));
        let annotated = annotated.and_then(|profile| match profile.as_str() {
            "runtime/default" => Some(SecurityProfile::RuntimeDefault),
            "unconfined" => Some(SecurityProfile::Unconfined),
            other => other.strip_prefix("localhost/").map(|name| SecurityProfile::Localhost(name.into())),
        });
        SecurityContext {
            run_as_user: own.run_as_user.or(pod.run_as_user),
            run_as_group: own.run_as_group.or(pod.run_as_group),
            run_as_non_root: own.run_as_non_root.or(pod.run_as_non_root),
            se_linux_options: own.se_linux_options.or_else(|| pod.se_linux_options.clone()),
            seccomp_profile: own.seccomp_profile.or_else(|| pod.seccomp_profile.clone()),
            app_armor_profile: own.app_armor_profile.or(annotated).or_else(|| pod.app_armor_profile.clone()),
            ..own
        }
    }

    /// Returns the `runAsUser` that all init and regular containers share, if there is one.
    pub fn common_run_as_user(&self) -> Option<u32> {
        let users = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers)
            .map(|container| self.effective_security_context(container).run_as_user);
        users.reduce(|a, b| a.filter(|_| a == b))?
    }
}
