# Prometheus alert rules. docs/troubleshooting.md says what to do about each.
#
# A worker's alerts keep its labels: `instance` where each pod is scraped, and `process` under `kvbaton serve`.
# The thresholds for latency suit a small model on CPUs. Set them to what your users were promised.
groups:
  - name: kvbaton.serving
    rules:
      - alert: KvbatonNoGenWorker
        expr: kvbaton_ready_workers{role="gen"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router has no gen worker, so it can serve no request.
      - alert: KvbatonRequestsFailing
        expr: |
          sum by (namespace, job) (rate(kvbaton_requests_total{outcome=~"failed|overloaded"}[5m]))
            / sum by (namespace, job) (rate(kvbaton_requests_total{outcome!="refused"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of valid requests fail or are turned away."
      - alert: KvbatonSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(kvbaton_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits more than 10 s for its first token.
      - alert: KvbatonSlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(kvbaton_inter_token_latency_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One token in 20 takes more than 0.5 s.

  - name: kvbaton.workers
    rules:
      - alert: KvbatonProcessDown
        expr: kvbaton_process_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.process }} is dead or frozen."
      - alert: KvbatonNoProgress
        expr: |
          kvbaton_requests_waiting + kvbaton_requests_running > 0
            and rate(kvbaton_generated_tokens_total[3m]) + rate(kvbaton_computed_prompt_tokens_total[3m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A {{ $labels.role }} worker has requests, and computes nothing.
      - alert: KvbatonStrandedBlocks
        expr: |
          kvbaton_kv_blocks_in_use > 0
            and kvbaton_requests_waiting + kvbaton_requests_running == 0
            unless ignoring (role) kvbaton_leases > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} worker holds {{ $value }} blocks for no request and no lease.
      - alert: KvbatonPreempting
        expr: rate(kvbaton_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} worker's KV pool is too small for its load, so it computes answers again.

  - name: kvbaton.handoff
    rules:
      - alert: KvbatonTransportFellBack
        expr: kvbaton_transport_info{configured="nixl", transport!="nixl"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} worker's KV travels by {{ $labels.transport }}, though NIXL is configured.
      - alert: KvbatonSlowTransfers
        expr: histogram_quantile(0.95, rate(kvbaton_transfer_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One pull in 20 over {{ $labels.transport }} takes more than 1 s.
      - alert: KvbatonHandoffsFailing
        expr: rate(kvbaton_handoff_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Handoffs keep failing, so a gen worker computes their prompts itself.
      - alert: KvbatonLeasesExpiring
        expr: rate(kvbaton_leases_ended_total{outcome="expired"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A ctx worker keeps holding KV that no gen comes for.
