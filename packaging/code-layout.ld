/*
 * Lays out the release build so that less of the code which a node does not run is resident.
 *
 * The kernel maps a program's code in blocks of 64 KiB, so a function that never runs is still resident if a neighbour
 * does. Each line here gathers the functions of one optional feature, by parts of their symbols' names. A pattern that
 * no longer matches costs memory and breaks nothing.
 */
SECTIONS {
  .text.optional : {
    /* Each type has its own copy of the sort for long lists, and most lists are short. */
    *(.text.*slice4sort6stable* .text.*slice4sort6shared* .text.*slice4sort8unstable*)

    /* Backtraces, and the commands other than the daemon. */
    *(.text.*gimli* .text.*addr2line* .text.*backtrace* .text.*rustc_demangle*)
    *(.text.*clap_complete* .text.*keelet*cli*doctor* .text.*keelet*cli*activate* .text.*keelet*cli*explain*)

    /* Volumes. */
    *(.text.*plugins*rbd*)
    *(.text.*plugins*iscsi*)
    *(.text.*plugins*flex*)
    *(.text.*plugin_volume_source* .text.*volume*plugins*util* .text.*volume*operations* .text.*reconciler*worker*)
    *(.text.*plugins*csi*)

    /* The proxy modes besides the default. */
    *(.text.*ipvs* .text.*netlink_packet_route*)
    *(.text.*nftables*)

    /* D-Bus, for the systemd cgroup driver and graceful shutdown. */
    *(.text.*zbus* .text.*zvariant*)

    *(.text.*mldsa* .text.*ml_dsa*)
    *(.text.*tungstenite* .text.*server*streaming*)
    *(.text.*credential_provider*)
    *(.text.*keelet*dynamic_config*)
    *(.text.*certificate_manager*)
    *(.text.*resources*devices*)
  }
}
INSERT AFTER .text;
