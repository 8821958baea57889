# Alert rules. e2e/monitoring/alerts-test.yaml tests them.
groups:
  - name: aliquot
    rules:
      - alert: AliquotNodeNotReady
        expr: max(gpu_fractioning_nodes_degraded) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes take no fractional pods"
          runbook: >-
            Run `kubectl aliquot doctor`, which gives each node's fault and its fix. A driver upgrade counts
            too.
      - alert: AliquotOperatorDown
        expr: absent(aliquot_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No Aliquot operator leads"
          runbook: >-
            Limits still hold, but conditions go stale, and with no replica new fractional pods are refused.
            See the aliquot-operator pods and their Lease.
      - alert: AliquotNvmlDown
        expr: aliquot_nvml_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "NVML does not answer on {{ $labels.node }}"
          runbook: >-
            The watchdog and eviction are blind there. Check the node with nvidia-smi, and drain it if the GPU
            is lost.
      - alert: AliquotMpsFailing
        expr: aliquot_mps_state{state="failing"} == 1 or ignoring (state) increase(aliquot_mps_restarts_total[15m]) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "MPS keeps failing on {{ $labels.node }}"
          runbook: >-
            Each restart stops the node's sm-sharing containers. The MpsRestarted Events and the aliquot-mps
            log give the cause; look for a client that faults or is killed while busy.
      - alert: AliquotWatchdogStop
        expr: increase(aliquot_container_watchdog_stops_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} went round its limit"
          runbook: >-
            Its processes were ended. Run `kubectl aliquot why` on it: a static or musl program cannot load
            the guard.
      - alert: AliquotUnaccountedMemory
        expr: aliquot_gpu_memory_unaccounted_bytes > 2 * 1024 * 1024 * 1024
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Memory of GPU {{ $labels.gpu }} on {{ $labels.node }} belongs to no process"
          runbook: >-
            Requests there may not be met. Look for managed memory, or exported memory whose descriptor is
            still open.
      - alert: AliquotBusyWhileSpilled
        expr: aliquot_container_memory_spilled_bytes > 0 and aliquot_container_utilization_ratio > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} computes from host memory"
          runbook: >-
            It may run many times slower, because busy neighbours hold the rest of its GPU. Raise its request, or
            move a pod to another GPU.
      - alert: AliquotGpuSick
        expr: aliquot_gpu_sick == 1 or aliquot_gpu_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} is sick or has failed"
          runbook: >-
            `kubectl aliquot status` gives the cause and the remedy. `kubectl aliquot drain` moves the GPU's pods
            away, and `kubectl aliquot uncordon` opens it again after the repair.
