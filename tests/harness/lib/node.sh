# shellcheck shell=bash
# Nodes. node-N has the address 10.200.0.(N+1) and the pods 10.244.N.0/24, and keeps its files in $STATE/node-N.

MAX_NODES=250
# Each node has its own of these, below $STATE/NAME/root, and an empty /run at every boot.
NODE_DIRECTORIES=(/var/lib /var/log /mnt /opt)

node_names() { find "$STATE" -maxdepth 1 -name 'node-*' -printf '%f\n' | sort -V; }
node_address() { echo "10.200.0.$((${1#node-} + 1))"; }
pod_subnet() { echo "10.244.${1#node-}.0/24"; }

require_node() { [[ $1 =~ ^node-[0-9]+$ && -d $STATE/$1 ]] || die "there is no node named '$1'"; }

require_visible_to_nodes() {
  local hidden
  for hidden in "${NODE_DIRECTORIES[@]}" /run; do
    [[ $1/ != "$hidden"/* ]] || die "$1 must lie outside $hidden, which each node replaces with its own"
  done
}

# Prints the first free name. Making the directory reserves it against a concurrent caller.
reserve_node_name() {
  local number
  for ((number = 1; number <= MAX_NODES; number++)); do
    if mkdir "$STATE/node-$number" 2>/dev/null; then
      echo "node-$number"
      return
    fi
  done
  die "cannot add another node"
}

create_node() {
  local dir=$STATE/$1 plugins=/usr/lib/cni
  [[ -x $plugins/bridge ]] || plugins=/usr/libexec/cni
  (umask 022 && mkdir -p "${NODE_DIRECTORIES[@]/#/$dir/root}" "$dir"/{cni,imported})
  new_client "$dir/kubelet" "/O=system:nodes/CN=system:node:$1"
  jq -n --arg subnet "$(pod_subnet "$1")" '{cniVersion: "1.0.0", name: "pods", plugins: [{
    type: "bridge", bridge: "pods", isDefaultGateway: true,
    ipam: {type: "host-local", subnet: $subnet, dataDir: "/run/cni/addresses"}}]}' >"$dir/cni/pods.conflist"
  cat >"$dir/containerd.toml" <<END
version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$BUSYBOX_IMAGE"
disable_apparmor = true
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$plugins"
conf_dir = "$dir/cni"
END
  cat >"$dir/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509:
    clientCAFile: $STATE/ca.crt
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
makeIPTablesUtilChains: false
# The machine's cgroups, memory and disk are not this kubelet's to manage.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard:
  memory.available: 10Mi
failSwapOn: false
imageGCHighThresholdPercent: 100
oomScoreAdj: 0
# Tests kill containers again and again.
featureGates:
  KubeletCrashLoopBackOffMax: true
crashLoopBackOff:
  maxContainerRestartPeriod: 2s
END
}

# Connects the calling network namespace to the switch. A fixed MAC address keeps ARP caches right across reboots.
plug_in() {
  local address mac
  address=$(node_address "$1")
  printf -v mac '02:00:00:00:00:%02x' "${address##*.}"
  ip -batch - <<END
link add eth0 address $mac type veth peer name $1 netns /proc/$(machine_pid control-plane)/ns/net
address add $address/24 dev eth0
link set eth0 up
route add default via $GATEWAY
END
  in_network ip link set "$1" master switch
  in_network ip route replace "$(pod_subnet "$1")" via "$address"
  [[ -e $STATE/$1/cut ]] || in_network ip link set "$1" up
}

# The kubelet writes these machine-wide settings when it starts. It gets plain files in their place.
shield_sysctls() {
  local setting
  for setting in /proc/sys/{vm/{overcommit_memory,panic_on_oom},kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}}; do
    [[ -e $setting ]] || continue
    mkdir -p "/run/shielded${setting%/*}"
    cat "$setting" >"/run/shielded$setting"
    mount --bind "/run/shielded$setting" "$setting"
  done
}

boot_node() {
  local dir=$STATE/$1 directory
  # This needs the host's /proc, to find the control plane.
  plug_in "$1"
  mount -t proc proc /proc
  mount -t tmpfs -o mode=755 tmpfs /run
  for directory in "${NODE_DIRECTORIES[@]}"; do mount --bind "$dir/root$directory" "$directory"; done
  shield_sysctls
  # Every mount is private at this point, so the sharing reaches the node's pods and not the host.
  mount --make-rshared /
  [[ ! -f $dir/fstab ]] || mount --all --fstab "$dir/fstab"

  daemon containerd --config="$dir/containerd.toml"
  wait_for containerd ctr version
  import_images "$1"
  daemon kubelet --config="$dir/kubelet.yaml" --kubeconfig="$dir/kubelet.conf" --node-ip="$(node_address "$1")"
}

is_schedulable() {
  in_network kubectl get node "$1" -o json |
    jq -e 'any(.status.conditions[]; .type == "Ready" and .status == "True") and .spec.taints == null'
}

await_node() {
  await_boot "$1"
  wait_for "$1 to be Ready" is_schedulable "$1"
}

power_off() {
  stop_machine "$1"
  # The kernel removes the link only some time after its namespace, which is too late for a quick restart.
  if is_on control-plane; then in_network ip link delete "$1" 2>/dev/null || true; fi
  remove_cgroups "$1"
}

destroy_node() {
  power_off "$1"
  in_network ip route flush "$(pod_subnet "$1")"
  in_network kubectl delete node "$1" --ignore-not-found >/dev/null
  empty_directory "$STATE/$1"
  rmdir "$STATE/$1"
}
