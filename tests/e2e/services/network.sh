# shellcheck shell=bash
# Joins three network namespaces to a node: two that stand for pods, and a client from outside.
# The pods greet with their name and the peer's address on port 8080, and echo on port 8081.

join() { # NAME IPV4_PREFIX IPV6_PREFIX
  ip netns add "$1"
  ip netns exec "$1" sysctl -qw net.ipv4.ip_forward=0
  ip -batch - <<END
link add v$1 type veth peer name eth0 netns $1
addr add $2.1/24 dev v$1
addr add $3::1/64 dev v$1 nodad
link set v$1 up
END
  ip -n "$1" -batch - <<END
addr add $2.2/24 dev eth0
addr add $3::2/64 dev eth0 nodad
link set eth0 up
link set lo up
route add default via $2.1
route add default via $3::1
END
}

serve() { # NAME LISTENER SCRIPT
  setsid ip netns exec "pod-$1" socat "$2,fork,reuseaddr,ipv6only=0" SYSTEM:"$3" </dev/null >/dev/null 2>&1 &
}

sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0
sysctl -qw net.ipv6.conf.default.accept_dad=0
join pod-a 10.244.200 fd44:0:0:a
join pod-b 10.244.201 fd44:0:0:b
join client 198.51.100 2001:db8
# The node's own packets need a route before any rule sees them. The client forwards nothing.
ip route add 10.96.0.0/16 via 198.51.100.2
ip route add 192.0.2.0/24 via 198.51.100.2
ip route add fd96::/112 via 2001:db8::2
ip route add 2001:db8:1::/64 via 2001:db8::2
for name in a b; do
  serve $name TCP6-LISTEN:8080 "echo $name \$SOCAT_PEERADDR"
  serve $name SCTP6-LISTEN:8080 "echo $name \$SOCAT_PEERADDR"
  serve $name UDP6-RECVFROM:8080 "read -r _; echo $name \$SOCAT_PEERADDR"
  serve $name TCP6-LISTEN:8081 cat
done
