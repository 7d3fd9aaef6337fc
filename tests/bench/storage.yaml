apiVersion: storage.berth.dev/v1
kind: LocalStorage
metadata: {name: berth}
spec:
  localPath: [/var/lib/berth/pools/bench]
  # The machine's own disk may be fuller than the default reserve allows.
  capacity: {reservePercent: 0}
