{{- $dram := include "kvconnector.mebibytes" .Values.dram.size | atoi }}
{{- $disk := include "kvconnector.mebibytes" .Values.disk.size | atoi }}
{{- /* Beside the arena: its index, the kernel's tables, the agent, and a command that is run in its container. */}}
{{- $request := add $dram (div $dram 32) 192 }}
{{- /* The arena stops growing at nine tenths of the limit. */}}
{{- $limit := div (mul $request 10) 9 }}
{{- $repository := required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvconnector.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kvconnector.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvconnector.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int64 .Values.runAsUser }}
        runAsGroup: {{ int64 .Values.runAsGroup }}
        {{- with .Values.sharedGroup }}
        supplementalGroups: [{{ int64 . }}]
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      {{- range $name := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
      {{- with get $.Values $name }}
      {{ $name }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: node-agent
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kvconnector, node-agent]
          env:
            - {name: KVC_DRAM_DIR, value: /kv/dram}
            - {name: KVC_DRAM_SIZE, value: "{{ $dram }}MiB"}
            {{- if $disk }}
            - {name: KVC_DISK_DIR, value: /kv/disk}
            {{- end }}
            - {name: KVC_DISK_SIZE, value: "{{ $disk }}MiB"}
            - {name: KVC_ALLOW_SHRINK, value: "on"}
            - {name: KVC_METRICS_ADDRESS, value: "{{ ternary "[::]" "0.0.0.0" .Values.metrics.ipv6 }}:{{ .Values.metrics.port }}"}
            {{- with .Values.sharedGroup }}
            - {name: KVC_GROUP, value: "{{ int64 . }}"}
            {{- end }}
            {{- /* vLLM's image asks NVIDIA's runtime for every GPU. */}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- /* Or NumPy starts a thread for each of the node's CPUs. */}}
            - {name: OPENBLAS_NUM_THREADS, value: "1"}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- /* The port opens once the arena is allocated. This allows five minutes, and a second for each 50 MiB. */}}
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: {{ add 150 (div $dram 100) }}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          {{- /* No CPU limit: a throttled agent would hold the index's lock for longer while it allocates. */}}
          resources:
            requests: {cpu: {{ .Values.cpuRequest | quote }}, memory: {{ $request }}Mi}
            limits: {memory: {{ $limit }}Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kv-dram, mountPath: /kv/dram, subPath: kvconnector}
            {{- if $disk }}
            - {name: kv-disk, mountPath: /kv/disk, subPath: kvconnector}
            {{- end }}
      volumes:
        - {name: kv-dram, hostPath: {path: {{ .Values.dram.hostPath | quote }}, type: Directory}}
        {{- if $disk }}
        - {name: kv-disk, hostPath: {path: {{ .Values.disk.hostPath | quote }}, type: Directory}}
        {{- end }}
