# shellcheck shell=bash
# What outlives a machine's namespaces: cgroups, loop devices and files.

# remove_cgroups NAME: those of the containers that the node ran when it lost power.
remove_cgroups() {
  local task
  for task in "$STATE/$1"/root/var/lib/containerd/io.containerd.runtime.v2.task/k8s.io/*/; do
    [[ -d $task ]] || continue
    rmdir /sys/fs/cgroup/{,*/}k8s.io/"$(basename "$task")" 2>/dev/null || true
  done
}

# Succeeds only on empty groups, so another cluster's are safe.
remove_parent_cgroups() { rmdir /sys/fs/cgroup/{,*/}k8s.io 2>/dev/null || true; }

loop_devices() { losetup --list --noheadings --output NAME,MAJ:MIN,BACK-MAJ:MIN,BACK-INO,BACK-FILE; }

# detach_loop_device DEVICE MAJ:MIN: first those whose files lie on it, since they keep it busy.
detach_loop_device() {
  local device number disk
  while read -r device number disk _; do
    [[ $disk != "$2" ]] || detach_loop_device "$device" "$number"
  done < <(loop_devices)
  losetup --detach "$1" 2>/dev/null || true
}

# detach_loop_devices DIRECTORY: a device that a node attached shows the node's path, so the inode identifies its file.
detach_loop_devices() {
  local device number disk inode file our_disk
  our_disk=$(stat -c %Hd:%Ld "$1")
  while read -r device number disk inode file; do
    if [[ $file == "$1"/* ]] || [[ $disk == "$our_disk" && -n $(find "$1" -xdev -inum "$inode" -print -quit) ]]; then
      detach_loop_device "$device" "$number"
    fi
  done < <(loop_devices)
}

# empty_directory DIRECTORY: removes everything in it but the cluster's marker, which lets a failed `down` be repeated.
empty_directory() {
  local target remove=(find "$1" -mindepth 1 -maxdepth 1 ! -path "$MARKER" -exec rm -rf --one-file-system {} +)
  detach_loop_devices "$1"
  while read -r target; do
    [[ $target != "$1"/* ]] || wait_for "$target to be unmounted" umount "$target"
  done < <(findmnt --list --noheadings --output TARGET | sort -r)
  if ! "${remove[@]}" 2>/dev/null; then
    chattr -R -f -i -a "$1" || true
    "${remove[@]}"
  fi
}
