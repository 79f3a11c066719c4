/*
 * Lays out the program so that less of the code which a node does not run is resident.
 *
 * When one function runs, the kernel maps 64 KiB of its neighbours too. So the code that most nodes never enter is
 * gathered here, and with it the code that runs only at the start, which keelet unmaps afterwards.
 *
 * The patterns are parts of symbols' names. One that no longer matches costs memory and breaks nothing.
 *
 * All code has to lie behind `.eh_frame_hdr`. Otherwise the linker sorts that table wrongly, and a panic cannot unwind.
 */
SECTIONS {
  .text.seldom : {
    /* These do run. They come first so that no later pattern takes them: equal destructors share one function, under
       any of their names. */
    *(.text.*drop_in_place* .text.*ResourceManager* .text.*5drift4sort* .text.*driftsort_main*)

    /* Backtraces, messages about bad input, and the commands other than the daemon. */
    *(.text.*5gimli4read[0-9]* .text.*9addr2line[0-9]* .text.*backtrace_rs* .text.*14rustc_demangle*)
    *(.text.*annotate_snippets* .text.*clap_complete* .text.*keelet*cli*doctor* .text.*anyhow*)
    *(.text.*keelet*cli*switch* .text.*keelet*cli*activate*)

    /* Answers to an operator's questions. */
    *(.text.*keelet*server*explain* .text.*server7own_log*)

    /* Each type has its own copy of the code for long lists and large maps, and most are small. */
    *(.text.*slice4sort6stable* .text.*slice4sort8unstable* .text.*sort6shared5pivot* .text.*bidirectional_merge*)
    *(.text.*BalancingContext*)

    /* The command line, the configuration, and the wiring of the agent. */
    *(.text.*clap_builder* .text.*serde_ignored* .text.*keelet_config*Deserialize* .text.*keelet_config6layers*)
    *(.text.*keelet_config*line_numbers* .text.*keelet_config5flags* .text.*keelet_config5proxy4load*)
    *(.text.*6keelet5agent3run* .text.*6server9listeners* .text.*dynamic_config* .text.*7proxier7Proxier*)
    *(.text.*ImageManager3new* .text.*5rcgen* .text.*5yasna* .text.*4idna* .text.*icu_normalizer*)
    *(.text.*serde_saphyr* .text.*granit_parser* .text.*encoding_rs*)

    /* Persistent volumes. */
    *(.text.*attach_detach* .text.*volume10operations* .text.*volume*reconciler* .text.*volume7resolve*)
    *(.text.*volume*plugins* .text.*format_and_mount* .text.*util9multipath* .text.*attach_limit*)
    *(.text.*plugin_volume_source* .text.*persistent_volume* .text.*csi_migration* .text.*csi_driver*)
    *(.text.*PodVolumeSync7request* .text.*backing_storage* .text.*keelet_host5block* .text.*process4tool*)

    /* Exclusive CPUs, NUMA alignment, devices and DRA. */
    *(.text.*cpus9selection* .text.*topology5merge* .text.*topology6search* .text.*MemoryState*)
    *(.text.*resources*dra* .text.*resources*devices* .text.*server13pod_resources* .text.*grpc_server*)
    *(.text.*7plugins7watcher* .text.*loona_hpack*)

    /* D-Bus, for the systemd cgroup driver and graceful shutdown. */
    *(.text.*zbus* .text.*winnow* .text.*keelet8shutdown*)

    /* The proxy modes nftables and IPVS, and Services in JSON. */
    *(.text.*proxy*nftables* .text.*proxy*ipvs* .text.*netlink*ipvs* .text.*netlink_packet_route* .text.*Emitable*)
    *(.text.*nftables11transaction* .text.*service_cidrs* .text.*service_objects*serde* .text.*null_as_default*)

    /* Static pods and image pulls, which a settled node does not need. */
    *(.text.*pod6mirror3run* .text.*sources3url* .text.*images7keyring* .text.*6puller* .text.*credential_providers*)

    *(.text.*traces8exporter* .text.*server10checkpoint* .text.*client7offline* .text.*miniz_oxide7inflate*)
    *(.text.*tungstenite* .text.*server9streaming* .text.*certificate_manager3csr* .text.*certificate_manager7serving*)

    /* The client's handshake, TLS 1.2, and signatures that few clusters use. */
    *(.text.*rustls6client2hs* .text.*rustls*client*tls12* .text.*rustls*server*tls12* .text.*rustls6client3ech*)
    *edwards25519*.o(.text .text.*)
    *(.text.*mldsa*)
  }
}
INSERT AFTER .eh_frame;
