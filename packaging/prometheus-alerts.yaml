# Prometheus rules for what only keelet knows. They need a scrape of /metrics on each node's port 10250.
groups:
  - name: keelet
    rules:
      - alert: KeeletNodeProblem
        expr: keelet_problems{reason!~"TaskFailed|ConfigNotUsed"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has the problem {{ $labels.reason }}"
          description: kubectl keelet explain gives its cause and a remedy.
      - alert: KeeletPodsStuckOnNode
        expr: keelet_stuck_pods{reason=~"ApiServer|ContainerRuntime|PodNetwork|Volume|Devices|Teardown"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.instance }} are stuck, with the reason {{ $labels.reason }}"
          description: This reason is usually the node's or a driver's. kubectl keelet explain names the pods.
      - alert: KeeletPodsStuck
        # A container in a crash loop is not stuck while it runs, so a gap of a few minutes does not count.
        expr: sum by (reason) (max_over_time(keelet_stuck_pods{reason=~"Image|ContainerConfig|CrashLoop|OOMKilled"}[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Pods are stuck, with the reason {{ $labels.reason }}"
          description: This reason is usually the workload's. kubectl keelet explain names the pods.
      - alert: KeeletConfigNotUsed
        expr: kubelet_node_config_error == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has refused or rolled back its ConfigMap"
          description: The node runs on its earlier configuration. kubectl keelet status says why.
      - alert: KeeletTrialDoesNotEnd
        expr: kubelet_node_config_on_trial == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The trial of a configuration on {{ $labels.instance }} does not end"
          description: A trial begins again whenever the node is not Ready. Look at kubectl keelet explain node/NAME.
      - alert: KeeletTaskRestarted
        # A task's series begins at its first failure, which increase() alone would miss.
        expr: >-
          increase(keelet_task_failures_total[1h]) > 0
          or (keelet_task_failures_total unless keelet_task_failures_total offset 1h)
        labels: {severity: warning}
        annotations:
          summary: "keelet's task {{ $labels.task }} has failed on {{ $labels.instance }}"
          description: This is a fault in keelet. Please report it, with kubectl keelet logs --warnings.
      - alert: KeeletRestarting
        expr: changes(process_start_time_seconds[30m]) > 3 and on (job, instance) keelet_stuck_pods
        labels: {severity: critical}
        annotations:
          summary: "keelet keeps starting again on {{ $labels.instance }}"
          description: Its pods keep running. kubectl keelet logs --warnings has the last words of each process.
