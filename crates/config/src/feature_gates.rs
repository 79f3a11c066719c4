//! The feature gates of the 1.34 kubelet. keelet behaves as that kubelet does with each gate at its default.

/// keelet follows either value of these gates, mostly because the field that they guard already decides.
const HONOURED: &str = "AllowDNSOnlyNodeCSR CustomCPUCFSQuotaPeriod ExecProbeTimeout KubeletCrashLoopBackOffMax \
    KubeletEnsureSecretPulledImages PreventStaticPodAPIReferences RotateKubeletServerCertificate";

/// keelet does not start if one of these gates is changed, because the change promises isolation or trust that keelet
/// would not give.
const REFUSED: &str = "AllAlpha AllBeta KubeletFineGrainedAuthz \
    KubeletInUserNamespace KubeletServiceAccountTokenForCredentialProviders MemoryQoS ProcMountType QOSReserved \
    SELinuxMount SupplementalGroupsPolicy UserNamespacesSupport";

const LOCKED_ON: &str = "\
    APIServerTracing AnonymousAuthConfigurableEndpoints AnyVolumeDataSource AuthorizeNodeWithSelectors \
    AuthorizeWithSelectors BtreeWatchCache CPUManagerPolicyOptions CRDValidationRatcheting CSIMigrationPortworx \
    ConsistentListFromCache CronJobsScheduledAnnotation CustomResourceFieldSelectors HonorPVReclaimPolicy \
    JobBackoffLimitPerIndex JobPodReplacementPolicy JobSuccessPolicy KubeletCgroupDriverFromCRI KubeletTracing \
    LoadBalancerIPMode LogarithmicScaleDown MatchLabelKeysInPodAffinity MemoryManager MultiCIDRServiceAllocator \
    NFTablesProxyMode NodeInclusionPolicyInPodTopologySpread NodeSwap OrderedNamespaceDeletion PodIndexLabel \
    PodLifecycleSleepAction PodLifecycleSleepActionAllowZero PodSchedulingReadiness ProbeHostPodSecurityStandards \
    RecoverVolumeExpansionFailure RecursiveReadOnlyMounts RelaxedDNSSearchValidation \
    RelaxedEnvironmentVariableValidation ResilientWatchCacheInitialization RetryGenerateName SchedulerQueueingHints \
    SeparateTaintEvictionController ServiceAccountTokenJTI ServiceAccountTokenNodeBinding \
    ServiceAccountTokenNodeBindingValidation ServiceAccountTokenPodNodeInfo ServiceTrafficDistribution \
    SidecarContainers SizeMemoryBackedVolumes StatefulSetAutoDeletePVC StreamingCollectionEncodingToJSON \
    StreamingCollectionEncodingToProtobuf StrictCostEnforcementForVAP StrictCostEnforcementForWebhooks \
    StructuredAuthenticationConfiguration StructuredAuthorizationConfiguration TopologyAwareHints WinDSR WinOverlay";

const LOCKED_OFF: &str = "AllowServiceLBStatusOnNonLB WatchFromStorageWithoutResourceVersion";

const ON_BY_DEFAULT: &str = "\
    APIResponseCompression APIServerIdentity AggregatedDiscoveryRemoveBetaType AllowParsingUserUIDFromCertAuth \
    CPUManagerPolicyBetaOptions ContainerCheckpoint ContextualLogging DRAAdminAccess DRAPrioritizedList \
    DRAResourceClaimDeviceStatus DRASchedulerFilterTimeout DeclarativeValidation DetectCacheInconsistency \
    DisableAllocatorDualWrite DisableCPUQuotaWithExclusiveCPUs DisableNodeKubeProxyVersion DynamicResourceAllocation \
    ExecProbeTimeout ExternalServiceAccountTokenSigner GracefulNodeShutdown GracefulNodeShutdownBasedOnPodPriority \
    ImageMaximumGCAge InOrderInformers InPlacePodVerticalScaling JobManagedBy KubeletFineGrainedAuthz KubeletPSI \
    KubeletPodResourcesDynamicResources KubeletPodResourcesGet KubeletPodResourcesListUseActivePods \
    KubeletSeparateDiskGC KubeletServiceAccountTokenForCredentialProviders ListFromCacheSnapshot LoggingBetaOptions \
    MatchLabelKeysInPodTopologySpread MatchLabelKeysInPodTopologySpreadSelectorMerge OpenAPIEnums PodDeletionCost \
    PodLevelResources PodObservedGenerationTracking PodReadyToStartContainersCondition PortForwardWebsockets \
    PreferSameTrafficDistribution PreventStaticPodAPIReferences ProcMountType ReloadKubeletServerCertificateFile \
    RemoteRequestHeaderUID RotateKubeletServerCertificate SELinuxChangePolicy SELinuxMountReadWriteOncePod \
    SchedulerAsyncPreemption SchedulerPopFromBackoffQ ServiceAccountNodeAudienceRestriction \
    SizeBasedListCostEstimate StatefulSetSemanticRevisionComparison StorageNamespaceIndex StorageVersionHash \
    StructuredAuthenticationConfigurationEgressSelector SupplementalGroupsPolicy SystemdWatchdog \
    TokenRequestServiceAccountUIDValidation TopologyManagerPolicyBetaOptions TopologyManagerPolicyOptions \
    TranslateStreamCloseWebsocketRequests UnauthenticatedHTTP2DOSMitigation UserNamespacesSupport \
    VolumeAttributesClass WatchList WindowsGracefulNodeShutdown";

const OFF_BY_DEFAULT: &str = "\
    APIServingWithRoutine AllAlpha AllBeta AllowDNSOnlyNodeCSR AllowInsecureKubeletCertificateSigningRequests \
    AllowOverwriteTerminationGracePeriodSeconds AllowUnsafeMalformedObjectDeletion CBORServingAndStorage \
    CPUManagerPolicyAlphaOptions CSIVolumeHealth ClearingNominatedNodeNameAfterBinding ClientsAllowCBOR \
    ClientsPreferCBOR CloudControllerManagerWebhook ClusterTrustBundle ClusterTrustBundleProjection ComponentFlagz \
    ComponentStatusz ConcurrentWatchObjectDecode ContainerRestartRules ContainerStopSignals \
    CoordinatedLeaderElection CrossNamespaceVolumeDataSource CustomCPUCFSQuotaPeriod DRAConsumableCapacity \
    DRADeviceBindingConditions DRADeviceTaints DRAExtendedResource DRAPartitionableDevices \
    DeclarativeValidationTakeover DeploymentReplicaSetTerminatingReplicas EnvFiles EventedPLEG GitRepoVolumeDriver \
    HPAConfigurableTolerance HPAScaleToZero HostnameOverride ImageVolume InPlacePodVerticalScalingAllocatedStatus \
    InPlacePodVerticalScalingExclusiveCPUs InPlacePodVerticalScalingExclusiveMemory InTreePluginPortworxUnregister \
    InformerResourceVersion KMSv1 KubeletCrashLoopBackOffMax KubeletEnsureSecretPulledImages KubeletInUserNamespace \
    KubeletRegistrationGetOnExistsOnly LocalStorageCapacityIsolationFSQuotaMonitoring LoggingAlphaOptions \
    MaxUnavailableStatefulSet MemoryQoS MutableCSINodeAllocatableCount MutatingAdmissionPolicy NodeLogQuery \
    NominatedNodeNameForExpectation PodAndContainerStatsFromCRI PodCertificateRequest PodLogsQuerySplitStreams \
    PodTopologyLabelsAdmission QOSReserved ReduceDefaultCrashLoopBackOffDecay RelaxedServiceNameValidation \
    ResourceHealthStatus RuntimeClassInImageCriApi SELinuxMount SchedulerAsyncAPICalls SeparateCacheWatchRPC \
    StorageCapacityScoring StorageVersionAPI StorageVersionMigrator StrictIPCIDRValidation \
    TopologyManagerPolicyAlphaOptions UnknownVersionInteroperabilityProxy UserNamespacesPodSecurityStandards \
    WatchCacheInitializationPostStartHook WatchListClient WindowsCPUAndMemoryAffinity WindowsHostNetwork";

/// The reason why keelet does not start with a feature gate's value.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum FeatureGateError {
    #[error("Kubernetes 1.34 has no such feature gate; remove it")]
    Unknown,
    #[error("this feature gate is locked to its default; remove it")]
    Locked,
    #[error("keelet does not support this setting; remove it")]
    Unsupported,
}

/// Returns whether keelet behaves as the gate's value says. Fails if keelet must not start with that value.
pub fn is_honoured(gate: &str, is_on: bool) -> Result<bool, FeatureGateError> {
    let is_in = |list: &str| list.split_whitespace().any(|known| known == gate);
    let default = is_in(LOCKED_ON) || is_in(ON_BY_DEFAULT);
    if !default && !is_in(LOCKED_OFF) && !is_in(OFF_BY_DEFAULT) {
        Err(FeatureGateError::Unknown)
    } else if is_on == default || is_in(HONOURED) {
        Ok(true)
    } else if is_in(LOCKED_ON) || is_in(LOCKED_OFF) {
        Err(FeatureGateError::Locked)
    } else if is_in(REFUSED) {
        Err(FeatureGateError::Unsupported)
    } else {
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_special_gates_are_real() {
        for gate in HONOURED.split_whitespace() {
            assert_eq!([true, false].map(|is_on| is_honoured(gate, is_on)), [Ok(true); 2], "{gate}");
        }
        for gate in REFUSED.split_whitespace() {
            assert_ne!(is_honoured(gate, true).is_ok(), is_honoured(gate, false).is_ok(), "{gate}");
        }
    }
}
