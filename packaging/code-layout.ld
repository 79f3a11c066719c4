/*
 * Lays out the release build so that less of the code which a node does not run is resident.
 *
 * When one function runs, the kernel maps its neighbours too: 64 KiB of them, or in a large segment up to 2 MiB. So each
 * section here gathers code that most nodes never enter, and lies between tables of data, which makes it a segment of its
 * own. A few functions that run at every start would make all of a section resident, so leave those out.
 *
 * The patterns are parts of symbols' names. One that no longer matches costs memory and breaks nothing.
 */
SECTIONS {
  .text.libraries : {
    /* Backtraces, messages about bad input, and the commands other than the daemon. */
    *(.text.*5gimli4read[0-9]* .text.*9addr2line[0-9]* .text.*backtrace_rs*)
    *(.text.*annotate_snippets* .text.*clap_builder*output* .text.*clap_complete* .text.*keelet*cli*doctor*Doctor*)

    /* Each type has its own copy of the code for long lists and large maps, and most are small. */
    *(.text.*slice4sort6stable* .text.*slice4sort8unstable* .text.*sort6shared5pivot*)
    *(.text.*BalancingContext*)
  }
}
INSERT AFTER .rodata;

SECTIONS {
  .text.features : {
    /* Persistent volumes. */
    *(.text.*attach_detach* .text.*volume10operations* .text.*reconciler6worker* .text.*volume7resolve*)
    *(.text.*rbd7fencing* .text.*iscsi5login* .text.*iscsi5disks* .text.*format_and_mount*)
    *(.text.*plugins2fc5disks* .text.*util9multipath*)
    *(.text.*publish_unpublish* .text.*stage_unstage* .text.*attach_limit* .text.*csi8vol_data*)

    /* Exclusive CPUs, NUMA alignment, and the calls to DRA drivers. */
    *(.text.*cpus9selection* .text.*topology5merge* .text.*topology6search*grown_sets* .text.*MemoryState*)
    *(.text.*dra13plugin_client* .text.*dra6health* .text.*dra14resource_claim* .text.*DraManager*prepare_claims*)
    *(.text.*dra7drivers*follow* .text.*devices9alignment* .text.*csi_migration*)

    /* D-Bus, for the systemd cgroup driver and graceful shutdown. */
    *(.text._ZN4zbus*)

    *(.text.*proxy8nftables* .text.*IpvsBackend*)
    *(.text.*traces8exporter* .text.*server10checkpoint*)
    *(.text.*tungstenite* .text.*server9streaming*)
    *(.text.*rustls6client5tls12* .text.*rustls6client3ech* .text.*certificate_manager3csr*)
  }
}
INSERT AFTER .gcc_except_table;
