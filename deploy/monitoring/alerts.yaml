# Prometheus alerts for kvconnector. docs/metrics.md says what to do about each.
# Every rule takes the names on vLLM's /metrics as well as those at KVC_METRICS_ADDRESS.
groups:
  - name: kvconnector
    rules:
      - alert: KVConnectorAuditMismatch
        expr: increase({__name__=~"(vllm:)?kvconnector_audit_mismatches_total"}[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: "An audit on {{ $labels.instance }} found stored KV that the model does not compute."

      # A kind's series begins with its first fault, which `increase` does not see.
      - alert: KVConnectorDamage
        expr: |
          increase({__name__=~"(vllm:)?kvconnector_backend_faults_total", kind=~"corrupt|damaged"}[1h]) > 0
          or
          (
            {__name__=~"(vllm:)?kvconnector_backend_faults_total", kind=~"corrupt|damaged"} > 0
            unless {__name__=~"(vllm:)?kvconnector_backend_faults_total"} offset 1h
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} found {{ $labels.kind }} data in {{ $labels.backend }}."

      - alert: KVConnectorBackendDown
        expr: '{__name__=~"(vllm:)?kvconnector_breaker_open"} == 1'
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has stopped calling {{ $labels.backend }}, and recomputes instead."

      - alert: KVConnectorBackendFaults
        expr: rate({__name__=~"(vllm:)?kvconnector_backend_faults_total", kind!~"corrupt|damaged"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Calls from {{ $labels.instance }} to {{ $labels.backend }} keep failing: {{ $labels.kind }}."

      - alert: KVConnectorSavesDropped
        expr: rate({__name__=~"(vllm:)?kvconnector_saves_dropped_total"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps dropping saves, as its first tier is too slow."

      - alert: KVConnectorBacklogDropped
        expr: rate({__name__=~"(vllm:)?kvconnector_backlog_dropped_bytes_total"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps giving up copies to {{ $labels.backend }}."

      # Every process on a machine reports the same store, so this takes each store once.
      - alert: KVConnectorTierTooSmall
        expr: |
          max by (tier, store) (
            increase({__name__=~"(vllm:)?kvconnector_evicted_bytes_total"}[5m])
            / {__name__=~"(vllm:)?kvconnector_capacity_bytes"}
            * ignoring (store) group_left (store) ({__name__=~"(vllm:)?kvconnector_store_info"} == 1)
          ) > 1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "The {{ $labels.tier }} store {{ $labels.store }} evicts more than its capacity every 5 minutes."

      - alert: KVConnectorHitRateFell
        expr: |
          (
            sum by (job, model_name) (rate({__name__=~"(vllm:)?kvconnector_tokens_matched_total"}[30m]))
            / (sum by (job, model_name) (rate({__name__=~"(vllm:)?kvconnector_tokens_asked_total"}[30m])) > 100)
          )
          < 0.5 * (
            sum by (job, model_name) (rate({__name__=~"(vllm:)?kvconnector_tokens_matched_total"}[6h]))
            / sum by (job, model_name) (rate({__name__=~"(vllm:)?kvconnector_tokens_asked_total"}[6h]))
            > 0.1
          )
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "The hit rate of {{ $labels.job }} is under half of what it was over the last 6 hours."
