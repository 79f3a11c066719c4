# scripts/package lays the files out, and fills in the version and the scripts.
%global _binary_payload w6.gzdio
%global _build_id_links none

Name: keelet
Version: @VERSION@
Release: 1
Summary: One daemon in place of Kubernetes' kubelet and kube-proxy
License: Unspecified
Requires: util-linux
Recommends: iptables

%description
keelet runs a Kubernetes node from the flags and files of the kubelet. The package installs beside upstream's kubelet, and
changes nothing until "keelet activate" is run.

%post
set -- configure
@POSTINST@

%preun
# rpm passes the number of versions that will be left.
[ "$1" = 0 ] && set -- remove
@PRERM@

%postun
[ "$1" = 0 ] && set -- remove
@POSTRM@

%files
%defattr(-, root, root)
/usr/bin/keelet
/usr/lib/systemd/system/keelet.service
/usr/share/keelet
/usr/share/doc/keelet
/usr/share/man/man8/keelet.8.gz
/usr/share/bash-completion/completions/keelet
/usr/share/zsh/site-functions/_keelet
/usr/share/fish/vendor_completions.d/keelet.fish
