# Hourly figures for `kubectl aliquot usage` and `advise`, which read a month of them in seconds.
# Each sample stands for one scrape interval, so a pod that lives for minutes counts for minutes, and a gap for nothing.
# The offset lets the last scrape of the hour arrive.
groups:
  - name: aliquot-history
    interval: 1h
    rules:
      - record: aliquot:scrape_interval_seconds:median1h
        expr: >-
          quantile(0.5, quantile_over_time(0.5, (idelta(aliquot_node_uptime_seconds[10m]) > 0)[1h:5m] offset 1m))

      # These two show the gaps: how long the GPUs were observed, and on how many nodes they should have been.
      - record: aliquot:observed_node_seconds:sum1h
        expr: >-
          sum(avg by (instance) (sum_over_time(aliquot_gpu_up[1h] offset 1m)))
          * on () group_left () aliquot:scrape_interval_seconds:median1h
      - record: aliquot:nodes:avg1h
        expr: >-
          avg_over_time((max(gpu_fractioning_nodes_ready) + max(gpu_fractioning_nodes_degraded))[1h:1m] offset 1m)
          or count(count by (node) (count_over_time(aliquot_nvml_up[1h] offset 1m)))

      # For `usage`.
      - record: aliquot:pod_booked_byte_seconds:sum1h
        expr: >-
          sum by (namespace, workload, pod) (sum_over_time(aliquot_container_memory_request_bytes[1h] offset 1m))
          * on () group_left () aliquot:scrape_interval_seconds:median1h
      - record: aliquot:pod_used_byte_seconds:sum1h
        expr: >-
          sum by (namespace, workload, pod) (sum_over_time(aliquot_container_memory_used_bytes[1h] offset 1m))
          * on () group_left () aliquot:scrape_interval_seconds:median1h
      - record: aliquot:pod_booked_gpu_seconds:sum1h
        expr: >-
          sum by (namespace, workload, pod) (sum_over_time(aliquot_container_memory_request_bytes[1h] offset 1m)
          / on (gpu_uuid) group_left () max by (gpu_uuid) (max_over_time(aliquot_gpu_memory_size_bytes[1h] offset 1m)))
          * on () group_left () aliquot:scrape_interval_seconds:median1h
      - record: aliquot:pod_whole_gpu_seconds:sum1h
        expr: >-
          sum by (namespace, workload, pod) (count_over_time(aliquot_container_memory_request_bytes[1h] offset 1m))
          * on () group_left () aliquot:scrape_interval_seconds:median1h
      - record: aliquot:pod_compute_seconds:sum1h
        expr: >-
          sum by (namespace, workload, pod) (sum_over_time(aliquot_container_utilization_ratio[1h] offset 1m))
          * on () group_left () aliquot:scrape_interval_seconds:median1h
      - record: aliquot:pod_compute_measured_seconds:sum1h
        expr: >-
          sum by (namespace, workload, pod) (count_over_time(aliquot_container_utilization_ratio[1h] offset 1m))
          * on () group_left () aliquot:scrape_interval_seconds:median1h

      # For `advise`.
      - record: aliquot:container_request_bytes:last1h
        expr: >-
          max by (namespace, workload, container) (last_over_time(aliquot_container_memory_request_bytes[1h] offset 1m))
      - record: aliquot:container_limit_bytes:last1h
        expr: >-
          max by (namespace, workload, container) (last_over_time(aliquot_container_memory_limit_bytes[1h] offset 1m))
      - record: aliquot:container_used_bytes:max1h
        expr: >-
          max by (namespace, workload, container) (max_over_time(aliquot_container_memory_used_bytes[1h] offset 1m))
      - record: aliquot:container_peak_bytes:max1h
        expr: >-
          max by (namespace, workload, container) (max_over_time(aliquot_container_memory_peak_bytes[1h] offset 1m))
      - record: aliquot:container_limit_use_ratio:avg1h
        expr: >-
          max by (namespace, workload, container) (avg_over_time(aliquot_container_memory_used_bytes[1h] offset 1m)
          / avg_over_time(aliquot_container_memory_limit_bytes[1h] offset 1m))
      - record: aliquot:container_copies:avg1h
        expr: >-
          sum by (namespace, workload, container) (count_over_time(aliquot_container_memory_request_bytes[1h] offset 1m)) / 3600
          * on () group_left () aliquot:scrape_interval_seconds:median1h
      # The limit under which it was refused, and the request under which it was evicted. A counter that is above 0
      # in its first sample has no increase, so it is looked for separately.
      - record: aliquot:container_refused_at_bytes:min1h
        expr: >-
          min by (namespace, workload, container) (min_over_time(aliquot_container_memory_limit_bytes[1h] offset 1m))
          and sum by (namespace, workload, container) (
          increase(aliquot_container_refused_allocations_total[1h] offset 1m) > 0
          or (max_over_time(aliquot_container_refused_allocations_total[1h] offset 1m) > 0
          unless max_over_time(aliquot_container_refused_allocations_total[1h] offset 61m)))
      - record: aliquot:container_evicted_at_bytes:min1h
        expr: >-
          min by (namespace, workload, container) (min_over_time(aliquot_container_memory_request_bytes[1h] offset 1m))
          and sum by (namespace, workload, container) (
          increase(aliquot_container_evictions_total[1h] offset 1m) > 0
          or (max_over_time(aliquot_container_evictions_total[1h] offset 1m) > 0
          unless max_over_time(aliquot_container_evictions_total[1h] offset 61m)))
      # The request under which it computed with memory spilled, for a quarter of the hour or more.
      - record: aliquot:container_slowed_at_bytes:min1h
        expr: >-
          min by (namespace, workload, container) (min_over_time(aliquot_container_memory_request_bytes[1h] offset 1m))
          and sum by (namespace, workload, container) (count_over_time((aliquot_container_memory_spilled_bytes > 0
          and aliquot_container_utilization_ratio > 0)[1h:5m] offset 1m) >= 3)
