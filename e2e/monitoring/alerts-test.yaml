# For `promtool test rules`: each alert is quiet at one time, and fires for the one bad series at another.
rule_files: [../../charts/aliquot/files/alerts.yaml]
tests:
  - name: AliquotNodeNotReady
    input_series:
      - {series: 'gpu_fractioning_nodes_degraded', values: 0x9 2x30}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertname="AliquotNodeNotReady", alertstate="firing"}'}
      - eval_time: 26m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotNodeNotReady", alertstate="firing"})
        exp_samples: [{labels: '{severity="warning"}', value: 1}]
  - name: AliquotOperatorDown
    input_series:
      - {series: 'aliquot_operator_leader{pod="a"}', values: 1x9 0x30}
      - {series: 'aliquot_operator_leader{pod="b"}', values: 0x40}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertname="AliquotOperatorDown", alertstate="firing"}'}
      - eval_time: 16m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotOperatorDown", alertstate="firing"})
        exp_samples: [{labels: '{severity="critical"}', value: 1}]
  - name: AliquotBusyWhileSpilled
    input_series:
      - {series: 'aliquot_container_memory_spilled_bytes{pod="a"}', values: 0x9 1000x30}
      - {series: 'aliquot_container_utilization_ratio{pod="a"}', values: 1x40}
      - {series: 'aliquot_container_memory_spilled_bytes{pod="idle"}', values: 1000x40}
      - {series: 'aliquot_container_utilization_ratio{pod="idle"}', values: 0x40}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertname="AliquotBusyWhileSpilled", alertstate="firing"}'}
      - eval_time: 26m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotBusyWhileSpilled", alertstate="firing"})
        exp_samples: [{labels: '{pod="a", severity="warning"}', value: 1}]
  - name: AliquotNvmlDown
    input_series:
      - {series: 'aliquot_nvml_up{node="a"}', values: 1x9 0x30}
      - {series: 'aliquot_nvml_up{node="b"}', values: 1x40}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertname="AliquotNvmlDown", alertstate="firing"}'}
      - eval_time: 16m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotNvmlDown", alertstate="firing"})
        exp_samples: [{labels: '{node="a", severity="critical"}', value: 1}]
  - name: AliquotMpsFailing
    input_series:
      - {series: 'aliquot_mps_restarts_total{node="a"}', values: 0x9 1+1x30}
      - {series: 'aliquot_mps_restarts_total{node="b"}', values: 0x9 1x30}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertname="AliquotMpsFailing", alertstate="firing"}'}
      - eval_time: 20m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotMpsFailing", alertstate="firing"})
        exp_samples: [{labels: '{node="a", severity="warning"}', value: 1}]
  - name: AliquotMpsFailing
    input_series:
      - {series: 'aliquot_mps_state{node="a", state="failing"}', values: 0x9 1x30}
      - {series: 'aliquot_mps_state{node="b", state="idle"}', values: 1x40}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertname="AliquotMpsFailing", alertstate="firing"}'}
      - eval_time: 16m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotMpsFailing", alertstate="firing"})
        exp_samples: [{labels: '{node="a", severity="warning", state="failing"}', value: 1}]
  - name: AliquotWatchdogStop
    input_series:
      - {series: 'aliquot_container_watchdog_stops_total{pod="a"}', values: 0x9 1x30}
    promql_expr_test:
      - {eval_time: 30m, expr: 'ALERTS{alertname="AliquotWatchdogStop", alertstate="firing"}'}
      - eval_time: 11m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotWatchdogStop", alertstate="firing"})
        exp_samples: [{labels: '{pod="a", severity="warning"}', value: 1}]
  - name: AliquotUnaccountedMemory
    input_series:
      - {series: 'aliquot_gpu_memory_unaccounted_bytes{gpu="0"}', values: 0x9 3e9x30}
      - {series: 'aliquot_gpu_memory_unaccounted_bytes{gpu="1"}', values: 3e8x40}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertname="AliquotUnaccountedMemory", alertstate="firing"}'}
      - eval_time: 26m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotUnaccountedMemory", alertstate="firing"})
        exp_samples: [{labels: '{gpu="0", severity="warning"}', value: 1}]
  - name: AliquotGpuSick
    input_series:
      - {series: 'aliquot_gpu_sick{gpu="0"}', values: 0x9 1x30}
      - {series: 'aliquot_gpu_up{gpu="1"}', values: 1x9 0x30}
      - {series: 'aliquot_gpu_up{gpu="2"}', values: 1x40}
    promql_expr_test:
      - {eval_time: 11m, expr: 'ALERTS{alertname="AliquotGpuSick", alertstate="firing"}'}
      - eval_time: 13m
        expr: sum without (alertname, alertstate) (ALERTS{alertname="AliquotGpuSick", alertstate="firing"})
        exp_samples: [{labels: '{gpu="0", severity="critical"}', value: 1}, {labels: '{gpu="1", severity="critical"}', value: 1}]
