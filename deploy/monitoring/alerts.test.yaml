# Run with: promtool test rules alerts.test.yaml
# In each case the target `vllm` has vLLM's names, `core` has those of KVC_METRICS_ADDRESS, and any other must not fire.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one audit mismatch fires at once, and for an hour
    interval: 1m
    input_series:
      - {series: 'vllm:kvconnector_audit_mismatches_total{instance="vllm"}', values: 0x9 1x80}
      - {series: 'kvconnector_audit_mismatches_total{instance="core"}', values: 0x9 1x80}
      - {series: 'kvconnector_audit_mismatches_total{instance="sound"}', values: 0x90}
    alert_rule_test:
      - {alertname: KVConnectorAuditMismatch, eval_time: 9m, exp_alerts: []}
      - alertname: KVConnectorAuditMismatch
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: vllm}
            exp_annotations: {summary: An audit on vllm found stored KV that the model does not compute.}
          - exp_labels: {severity: critical, instance: core}
            exp_annotations: {summary: An audit on core found stored KV that the model does not compute.}
      - {alertname: KVConnectorAuditMismatch, eval_time: 75m, exp_alerts: []}

  - name: damage fires for a first fault and for a later one, but not for a timeout
    interval: 1m
    input_series:
      - {series: 'vllm:kvconnector_backend_faults_total{instance="vllm", backend="local", kind="corrupt"}', values: _x70 1x80}
      - {series: 'kvconnector_backend_faults_total{instance="core", backend="local", kind="damaged"}', values: 1x69 2x80}
      - {series: 'kvconnector_backend_faults_total{instance="slow", backend="local", kind="timeout"}', values: _x70 1+1x80}
    alert_rule_test:
      - {alertname: KVConnectorDamage, eval_time: 69m, exp_alerts: []}
      - alertname: KVConnectorDamage
        eval_time: 72m
        exp_alerts:
          - exp_labels: {severity: warning, instance: vllm, backend: local, kind: corrupt}
            exp_annotations: {summary: vllm found corrupt data in local.}
          - exp_labels: {severity: warning, instance: core, backend: local, kind: damaged}
            exp_annotations: {summary: core found damaged data in local.}
      - {alertname: KVConnectorDamage, eval_time: 135m, exp_alerts: []}

  - name: a breaker fires once it has been open for 5 minutes
    interval: 1m
    input_series:
      - {series: 'vllm:kvconnector_breaker_open{instance="vllm", backend="s3"}', values: 1x10}
      - {series: 'kvconnector_breaker_open{instance="core", backend="local/disk"}', values: 1x10}
      - {series: 'kvconnector_breaker_open{instance="brief", backend="s3"}', values: 1 1 1 0 1 1 1 0}
    alert_rule_test:
      - {alertname: KVConnectorBackendDown, eval_time: 4m, exp_alerts: []}
      - alertname: KVConnectorBackendDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: vllm, backend: s3}
            exp_annotations: {summary: "vllm has stopped calling s3, and recomputes instead."}
          - exp_labels: {severity: warning, instance: core, backend: local/disk}
            exp_annotations: {summary: "core has stopped calling local/disk, and recomputes instead."}

  - name: faults fire if they go on, and not for one burst
    interval: 1m
    input_series:
      - {series: 'vllm:kvconnector_backend_faults_total{instance="vllm", backend="s3", kind="timeout"}', values: 1+1x20}
      - {series: 'kvconnector_backend_faults_total{instance="core", backend="files", kind="full"}', values: 1+1x20}
      - {series: 'kvconnector_backend_faults_total{instance="burst", backend="s3", kind="timeout"}', values: 1 500x20}
      - {series: 'kvconnector_backend_faults_total{instance="other", backend="s3", kind="corrupt"}', values: 1+1x20}
    alert_rule_test:
      - {alertname: KVConnectorBackendFaults, eval_time: 14m, exp_alerts: []}
      - alertname: KVConnectorBackendFaults
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: vllm, backend: s3, kind: timeout}
            exp_annotations: {summary: "Calls from vllm to s3 keep failing: timeout."}
          - exp_labels: {severity: warning, instance: core, backend: files, kind: full}
            exp_annotations: {summary: "Calls from core to files keep failing: full."}

  - name: dropped saves fire if they go on, and not for one burst
    interval: 1m
    input_series:
      - {series: 'vllm:kvconnector_saves_dropped_total{instance="vllm"}', values: 0+1x20}
      - {series: 'kvconnector_saves_dropped_total{instance="core"}', values: 0+1x20}
      - {series: 'kvconnector_saves_dropped_total{instance="burst"}', values: 0 500x20}
    alert_rule_test:
      - {alertname: KVConnectorSavesDropped, eval_time: 14m, exp_alerts: []}
      - alertname: KVConnectorSavesDropped
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: vllm}
            exp_annotations: {summary: "vllm keeps dropping saves, as its first tier is too slow."}
          - exp_labels: {severity: warning, instance: core}
            exp_annotations: {summary: "core keeps dropping saves, as its first tier is too slow."}

  - name: dropped copies fire if they go on, and not for one burst
    interval: 1m
    input_series:
      - {series: 'vllm:kvconnector_backlog_dropped_bytes_total{instance="vllm", backend="s3"}', values: 0+4096x20}
      - {series: 'kvconnector_backlog_dropped_bytes_total{instance="core", backend="s3"}', values: 0+4096x20}
      - {series: 'kvconnector_backlog_dropped_bytes_total{instance="burst", backend="s3"}', values: 0 4096x20}
    alert_rule_test:
      - {alertname: KVConnectorBacklogDropped, eval_time: 14m, exp_alerts: []}
      - alertname: KVConnectorBacklogDropped
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: vllm, backend: s3}
            exp_annotations: {summary: vllm keeps giving up copies to s3.}
          - exp_labels: {severity: warning, instance: core, backend: s3}
            exp_annotations: {summary: core keeps giving up copies to s3.}

  # The disk would be over the limit if its two reports were added up.
  - name: a store that turns over too fast fires once, however many processes report it
    interval: 1m
    input_series:
      - {series: 'vllm:kvconnector_store_info{instance="vllm", tier="dram", store="a"}', values: 1x40}
      - {series: 'vllm:kvconnector_store_info{instance="vllm", tier="dram", store="former"}', values: 0x40}
      - {series: 'vllm:kvconnector_capacity_bytes{instance="vllm", tier="dram"}', values: 1000x40}
      - {series: 'vllm:kvconnector_evicted_bytes_total{instance="vllm", tier="dram"}', values: 0+300x40}
      - {series: 'vllm:kvconnector_store_info{instance="replica", tier="dram", store="a"}', values: 1x40}
      - {series: 'vllm:kvconnector_capacity_bytes{instance="replica", tier="dram"}', values: 1000x40}
      - {series: 'vllm:kvconnector_evicted_bytes_total{instance="replica", tier="dram"}', values: 0+300x40}
      - {series: 'kvconnector_store_info{instance="core", tier="dram", store="b"}', values: 1x40}
      - {series: 'kvconnector_capacity_bytes{instance="core", tier="dram"}', values: 1000x40}
      - {series: 'kvconnector_evicted_bytes_total{instance="core", tier="dram"}', values: 0+300x40}
      - {series: 'kvconnector_store_info{instance="core", tier="disk", store="c"}', values: 1x40}
      - {series: 'kvconnector_capacity_bytes{instance="core", tier="disk"}', values: 2000x40}
      - {series: 'kvconnector_evicted_bytes_total{instance="core", tier="disk"}', values: 0+300x40}
      - {series: 'kvconnector_store_info{instance="rank", tier="disk", store="c"}', values: 1x40}
      - {series: 'kvconnector_capacity_bytes{instance="rank", tier="disk"}', values: 2000x40}
      - {series: 'kvconnector_evicted_bytes_total{instance="rank", tier="disk"}', values: 0+300x40}
    alert_rule_test:
      - {alertname: KVConnectorTierTooSmall, eval_time: 30m, exp_alerts: []}
      - alertname: KVConnectorTierTooSmall
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info, tier: dram, store: a}
            exp_annotations: {summary: The dram store a evicts more than its capacity every 5 minutes.}
          - exp_labels: {severity: info, tier: dram, store: b}
            exp_annotations: {summary: The dram store b evicts more than its capacity every 5 minutes.}

  - name: a hit rate that falls fires, unless it was low before or there is little traffic
    interval: 5m
    input_series:
      - {series: 'vllm:kvconnector_tokens_asked_total{job="vllm", model_name="m"}', values: 0+100000x90}
      - {series: 'vllm:kvconnector_tokens_matched_total{job="vllm", model_name="m"}', values: 0+50000x72 3605000+5000x17}
      - {series: 'kvconnector_tokens_asked_total{job="core"}', values: 0+100000x90}
      - {series: 'kvconnector_tokens_matched_total{job="core"}', values: 0+50000x72 3600000x17}
      - {series: 'kvconnector_tokens_asked_total{job="steady"}', values: 0+100000x90}
      - {series: 'kvconnector_tokens_matched_total{job="steady"}', values: 0+50000x90}
      - {series: 'kvconnector_tokens_asked_total{job="low"}', values: 0+100000x90}
      - {series: 'kvconnector_tokens_matched_total{job="low"}', values: 0+5000x72 360000x17}
      - {series: 'kvconnector_tokens_asked_total{job="quiet"}', values: 0+1000x90}
      - {series: 'kvconnector_tokens_matched_total{job="quiet"}', values: 0+500x72 36000x17}
    alert_rule_test:
      - {alertname: KVConnectorHitRateFell, eval_time: 390m, exp_alerts: []}
      - alertname: KVConnectorHitRateFell
        eval_time: 430m
        exp_alerts:
          - exp_labels: {severity: info, job: vllm, model_name: m}
            exp_annotations: {summary: The hit rate of vllm is under half of what it was over the last 6 hours.}
          - exp_labels: {severity: info, job: core}
            exp_annotations: {summary: The hit rate of core is under half of what it was over the last 6 hours.}
