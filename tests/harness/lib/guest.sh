# shellcheck shell=bash
# A virtual machine with Debian's kernel and this machine's files: building its initramfs, and running a command in it.

GUEST=$BERTH_TOOLS/guest
GUEST_MINUTES=20
# In the order of loading. Filesystems ask for crc32c at run time, so it is not among their dependencies.
GUEST_MODULES=('crc32c?generic' virtio_pci 9pnet_virtio 9p overlay loop quota_v2 ext4 xfs btrfs nvme sd_mod virtio_scsi virtio_blk)
# More arguments for QEMU.
GUEST_DEVICES=()
QEMU=qemu-system-$(uname -m)

# Process 1, until the root is ready. The job is a directory that both sides can write.
guest_init() {
  cat <<'END'
#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done
mkdir /host /memory /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t tmpfs -o size=85% tmpfs /memory
mkdir -m 755 /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mount -t tmpfs -o mode=755 tmpfs /new/run
mkdir /new/dev/shm /new/run/job
mount -t tmpfs tmpfs /new/dev/shm
mount -t 9p -o trans=virtio,version=9p2000.L job /new/run/job
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
ip link set lo up
exec switch_root /new /bin/bash /run/job/script
END
}

guest_recipe() { echo "${GUEST_MODULES[*]}" && guest_init; }

guest_is_built() { guest_recipe | cmp -s - "$GUEST/recipe"; }

# add_module KERNEL DESTINATION NAME: after those it depends on. A module that has no file is built into the kernel.
add_module() {
  local file copy dependency
  file=$(find "$1" -name "${3//[-_]/[-_]}.ko*" -print -quit)
  copy=$2/$(basename "$file" .xz)
  [[ -n $file && ! -e $copy ]] || return 0
  if [[ $file == *.xz ]]; then busybox xzcat "$file"; else cat "$file"; fi >"$copy"
  for dependency in $(tr '\0' '\n' <"$copy" | LC_ALL=C sed -n '/^depends=/{s/^depends=//;s/,/ /g;p}'); do
    add_module "$1" "$2" "$dependency"
  done
  echo "${copy##*/}" >>"$2/order"
}

# build_guest KERNEL: from that directory, which holds an unpacked linux-image package.
build_guest() {
  local root=$SCRATCH/initramfs module
  mkdir -p "$root"/{bin,modules} "$SCRATCH/guest"
  cp "$(command -v busybox)" "$root/bin/"
  guest_init >"$root/init"
  chmod 755 "$root/init"
  for module in "${GUEST_MODULES[@]}"; do add_module "$1" "$root/modules" "$module"; done

  (cd "$root" && find . | busybox cpio -o -H newc) >"$SCRATCH/guest/initramfs"
  cp "$1"/boot/vmlinuz-* "$SCRATCH/guest/kernel"
  guest_recipe >"$SCRATCH/guest/recipe"
  rm -rf "$GUEST"
  mv "$SCRATCH/guest" "$GUEST"
}

# guest_script COMMAND…: process 1, once the root is ready.
guest_script() {
  local name settings=()
  for name in PATH "${!BERTH_@}" "${!RUST_@}"; do settings+=("$name=${!name}"); done
  cat <<END
(cd ${PWD@Q} && exec /usr/bin/env -i ${settings[*]@Q} /bin/sh -c 'exec "\$@"' sh ${*@Q}) </dev/null >>/run/job/output 2>&1
echo \$? >/run/job/status
echo o >/proc/sysrq-trigger
/bin/sleep infinity
END
}

# For `on_exit`: ends the guest if it still runs, and removes its files.
remove_guest() {
  local job
  for job in $(jobs -pr); do kill "$job" 2>/dev/null || true; done
  wait
  rm -rf "$SCRATCH"
}

# run_in_guest COMMAND…: returns its status.
run_in_guest() {
  local machine=() console qemu ending=0 job=${SCRATCH//,/,,}
  case $(uname -m) in
    x86_64)
      console=ttyS0
      # /dev/kvm alone does not show that the processor can run an ordinary guest.
      if [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then machine=(-accel kvm); fi
      ;;
    aarch64)
      console=ttyAMA0
      machine=(-machine "virt,gic-version=max")
      [[ ! -w /dev/kvm ]] || machine+=(-accel kvm)
      ;;
    *) die "there is no guest for $(uname -m)" ;;
  esac

  guest_script "$@" >"$SCRATCH/script"
  touch "$SCRATCH/output"
  timeout --foreground --kill-after 5 "${GUEST_MINUTES}m" \
    "$QEMU" "${machine[@]}" -accel tcg -cpu max -smp 2 -m 2G -nodefaults -nic none -display none -no-reboot \
    -kernel "$GUEST/kernel" -initrd "$GUEST/initramfs" -append "console=$console quiet panic=-1 oops=panic" -serial stdio \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -fsdev "local,id=job,path=$job,security_model=none" -device virtio-9p-pci,fsdev=job,mount_tag=job \
    "${GUEST_DEVICES[@]}" \
    </dev/null >"$SCRATCH/console" 2>&1 &
  qemu=$!
  tail --follow --lines +1 --sleep-interval 0.2 --pid "$qemu" "$SCRATCH/output" &
  wait $!
  wait "$qemu" || ending=$?

  if [[ ! -s $SCRATCH/status ]]; then
    tail --lines 60 "$SCRATCH/console" >&2
    ((ending != 124)) || die "the guest did not finish in $GUEST_MINUTES minutes"
    die "the guest died before the command had finished"
  fi
  return "$(<"$SCRATCH/status")"
}
