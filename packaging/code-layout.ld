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
    /* Backtraces, messages about bad input, and the commands other than the daemon. */
    *(.text.*5gimli4read[0-9]* .text.*9addr2line[0-9]* .text.*backtrace_rs* .text.*14rustc_demangle*)
    *(.text.*annotate_snippets* .text.*clap_complete* .text.*keelet*cli*doctor*)

    /* Each type has its own copy of the code for long lists and large maps, and most are small. */
    *(.text.*slice4sort6stable* .text.*slice4sort8unstable* .text.*sort6shared5pivot*)
    *(.text.*BalancingContext*)

    /* The command line, the configuration, and the wiring of the agent. */
    *(.text.*clap_builder* .text.*serde_ignored* .text.*keelet_config*Deserialize* .text.*keelet_config6layers*)
    *(.text.*keelet_config*line_numbers* .text.*6keelet5agent3run* .text.*6server9listeners* .text.*dynamic_config*)
    *(.text.*5rcgen* .text.*5yasna* .text.*encoding_rs* .text.*4idna* .text.*serde_saphyr* .text.*granit_parser*)

    /* Persistent volumes. */
    *(.text.*attach_detach* .text.*volume10operations* .text.*volume*reconciler* .text.*volume7resolve*)
    *(.text.*volume*plugins* .text.*format_and_mount* .text.*util9multipath* .text.*attach_limit*)
    *(.text.*plugin_volume_source* .text.*persistent_volume* .text.*csi_migration*)

    /* Exclusive CPUs, NUMA alignment, devices and DRA. */
    *(.text.*cpus9selection* .text.*topology5merge* .text.*topology6search* .text.*MemoryState*)
    *(.text.*resources*dra* .text.*resources*devices* .text.*pod_resources* .text.*grpc_server*)

    /* D-Bus, for the systemd cgroup driver and graceful shutdown. */
    *(.text.*zbus*)

    *(.text.*proxy*nftables* .text.*proxy*ipvs* .text.*netlink*ipvs* .text.*service_objects*serde*)
    *(.text.*traces8exporter* .text.*server10checkpoint* .text.*credential_providers* .text.*client7offline*)
    *(.text.*tungstenite* .text.*server9streaming*)
    *(.text.*rustls6client5tls12* .text.*rustls6server5tls12* .text.*rustls6client3ech* .text.*certificate_manager*)
  }
}
INSERT AFTER .eh_frame;
