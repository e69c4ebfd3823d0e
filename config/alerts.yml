groups:
  - name: batchwell
    rules:
      - alert: BatchwellDown
        expr: up{job="batchwell"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: BatchwellHasNoWorkers
        expr: batchwell_workers_alive == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot start a worker. Its log says why"

      - alert: BatchwellReplicasMissing
        expr: batchwell_replicas_alive < batchwell_replicas_wanted
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Only {{ $value }} replicas of {{ $labels.instance }} serve. Its log says why"

      - alert: BatchwellTrainersWait
        expr: batchwell_held_back{by!~"idle|unknown|trainer"} * ignoring (by) group_left batchwell_trainer_wait_ratio > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Trainers of {{ $labels.stream }} wait {{ $value | humanizePercentage }} of their time; the cause is {{ $labels.by }}"

      - alert: BatchwellWorkersKeepDying
        expr: increase(batchwell_workers_restarts_total[10m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Workers of {{ $labels.instance }} crash or hang again and again"

      - alert: BatchwellBadSamples
        expr: increase(batchwell_bad_samples_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.stream }} has met new bad samples. The dashboard lists them"

      - alert: BatchwellGraphOverloaded
        expr: rate(batchwell_graph_refused_total[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Graph {{ $labels.graph }} refuses requests. Give its busiest node more workers"

      - alert: BatchwellGraphFails
        expr: rate(batchwell_graph_failed_total[5m]) > 0.05 * rate(batchwell_graph_answered_total[5m])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over one request in twenty fails in graph {{ $labels.graph }}"
