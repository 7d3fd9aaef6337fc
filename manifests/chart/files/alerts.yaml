groups:
  - name: berth
    rules:
      - alert: BerthPoolFilling
        expr: berth_agent_pool_used_bytes{layout="Directory"} / berth_agent_pool_size_bytes > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.path }} on {{ $labels.node }} is over 85% full. Free some space or add a disk."
      - alert: BerthVolumeOverSize
        expr: berth_agent_volume_used_bytes > berth_agent_volume_size_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} holds more than its size. Grow it, or delete some data."
      - alert: BerthPoolMissing
        expr: berth_agent_pool_faulty == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.path }} on {{ $labels.node }} is missing, read-only or failing. Run kubectl berth status."
      - alert: BerthPoolHung
        expr: berth_agent_pool_hung == 1
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.path }} on {{ $labels.node }} does not answer. Check the disk and the kernel's log."
      - alert: BerthAgentDown
        expr: max by (node) (berth_controller_agent_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} is out of reach. Check the node and the agent's pod."
      - alert: BerthNoLeader
        expr: absent(berth_controller_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No controller leads, so no claim is served. Check the controller's pods."
      - alert: BerthWipeFailing
        # A wipe that fails is Wiping again during each retry.
        expr: sum by (node) (berth_agent_unfinished_wipes{phase=~"Failed|Waiting"}) > 0 or sum by (node) (increase(berth_agent_wipe_failures_total[30m])) > 0
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: "A wipe on {{ $labels.node }} keeps failing or waiting. Run kubectl berth wipes."
      - alert: BerthClaimWaiting
        expr: max(berth_controller_waiting_claims) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} claims wait for a volume. Run kubectl berth status."
      - alert: BerthNodeLost
        expr: max by (node, storage) (berth_controller_lost_volumes) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} volumes of {{ $labels.storage }} on {{ $labels.node }} are lost. Bring the node or disk back, or run kubectl berth forget."
      - alert: BerthOrphans
        expr: max(berth_controller_orphans) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} volumes hold data and have no PersistentVolume. Run kubectl berth orphans."
      - alert: BerthMoveStuck
        expr: max by (move) (berth_controller_move_waiting{reason!~"Held|Queued"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The move {{ $labels.move }} does not get on. Run kubectl berth moves."
