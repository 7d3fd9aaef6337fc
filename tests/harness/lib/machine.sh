# shellcheck shell=bash
# A machine (the control plane or a node) is a process 1 in network, mount, PID and UTS namespaces of its own.
# Nothing else holds those namespaces, so ending that process ends every process, mount and interface in them.

# started_at PID: tells a process from a later one with the same ID. Fails for one that has ended.
started_at() {
  local stat fields
  read -r stat 2>/dev/null <"/proc/$1/stat" || return
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] && echo "$(</proc/sys/kernel/random/boot_id)/${fields[19]}"
}

# machine_pid NAME: the `unshare` whose child is the machine's process 1. Fails if the machine is off.
machine_pid() {
  local pid started
  read -r pid started 2>/dev/null <"$STATE/$1/pid" || return
  [[ $(started_at "$pid") == "${started:-unknown}" ]] && echo "$pid"
}

is_on() { machine_pid "$1" >/dev/null; }
is_off() { ! is_on "$1"; }
has_booted_or_died() { [[ -e $STATE/$1/booted ]] || is_off "$1"; }

start_machine() {
  rm -f "$STATE/$1/booted"
  env -i -C / PATH="$PATH" BERTH_TOOLS="$BERTH_TOOLS" BERTH_CLUSTER="$STATE" \
    setsid unshare --net --mount --propagation private --uts --pid --fork --kill-child \
    "$HARNESS/lib/init" "$1" </dev/null >>"$STATE/$1/init.log" 2>&1 &
  echo "$! $(started_at $!)" >"$STATE/$1/pid"
  disown
}

await_boot() {
  wait_for "$1 to boot" has_booted_or_died "$1"
  is_on "$1" || die "$1 did not boot: $(tail -n 5 "$STATE/$1/init.log")"
}

stop_machine() {
  local pid
  if pid=$(machine_pid "$1"); then
    # `unshare` outlives its child, which outlives everything else in the machine.
    kill -KILL "$(pgrep --parent "$pid" || echo "$pid")" 2>/dev/null || true
    wait_for "$1 to stop" is_off "$1"
  fi
  rm -f "$STATE/$1"/{pid,booted}
}

# How the next two run their command. With `exec` it replaces the script, and so gets the signals meant for it.
ENTER='command'

# in_network CMD…: runs CMD in the control plane's network.
in_network() {
  local pid
  pid=$(machine_pid control-plane) || die "the cluster in $STATE is not running"
  "$ENTER" nsenter --net="/proc/$pid/ns/net" "$@"
}

# in_machine NAME CMD…
in_machine() {
  local pid
  pid=$(machine_pid "$1") || die "$1 is off"
  "$ENTER" nsenter --target "$pid" --net --mount --uts --pid="/proc/$pid/ns/pid_for_children" "${@:2}"
}

# signal_daemon MACHINE DAEMON SIGNAL
signal_daemon() {
  [[ -f $STATE/$1/$2.pid ]] || die "$1 has no daemon $2"
  in_machine "$1" sh -c "kill -$3 $(<"$STATE/$1/$2.pid")"
}

has_ended() { ! signal_daemon "$1" "$2" 0; }
