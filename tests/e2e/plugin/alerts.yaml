# For promtool: the alerts whose causes a test cannot give a real node, or cannot wait for.
rule_files: [../../../packaging/prometheus-alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'keelet_task_failures_total{instance="a", task="pod worker"}', values: "_x10 1x100"}
      - {series: 'keelet_stuck_pods{instance="a", reason="CrashLoop"}', values: "1x20 0 1x20 0x60"}
      - {series: 'kubelet_node_config_on_trial{instance="a"}', values: "1x70 0x40"}
      - {series: 'process_start_time_seconds{instance="a"}', values: "0+60x5 300x100"}
      - {series: 'process_start_time_seconds{instance="other"}', values: "0+60x100"}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{alertname="KeeletRestarting", instance="a"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="KeeletTaskRestarted"}', value: 1}
          - {labels: '{alertname="KeeletPodsStuck"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="KeeletTaskRestarted"}', value: 1}
          - {labels: '{alertname="KeeletTrialDoesNotEnd"}', value: 1}
      - expr: ALERTS
        eval_time: 90m
        exp_samples: []
