# shellcheck shell=bash
# Where the development tools lie. Every script sources this.

export KEELET_CACHE=${KEELET_CACHE:-/var/cache/keelet-dev}
export KUBERNETES_VERSION=1.34.3
export KEELET_RUNTIME=${KEELET_RUNTIME:-containerd2}
tools=$KEELET_CACHE/tools
[[ $PATH == *"$tools"* ]] ||
  export PATH=${KEELET_KUBERNETES:-$KEELET_CACHE/kubernetes/bin}:$tools/usr/bin:$tools/usr/sbin:$PATH:/usr/sbin:/sbin:$KEELET_CACHE/cargo-deny/bin

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

need_root() {
  [[ $EUID == 0 ]] || fail "run this as root; it makes namespaces and installs packages"
}

need_isolation() {
  [[ -e /run/keelet-isolated ]] || fail "this would change the machine; start it through ./dev"
}

# wait_for WHAT COMMAND...
wait_for() {
  local deadline=$((SECONDS + 180))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { tail -n 15 "$KEELET_LOGS"/*.log >&2; fail "$1 did not come up"; }
    sleep 0.2
  done
}

# spawn NAME COMMAND...: runs until the namespaces end.
spawn() {
  setsid "${@:2}" </dev/null >>"$KEELET_LOGS/$1.log" 2>&1 &
  echo $! >"/run/$1.pid"
}
