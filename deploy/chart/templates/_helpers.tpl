{{- define "kvconnector.selector" -}}
app.kubernetes.io/name: kvconnector
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvconnector.labels" -}}
{{ include "kvconnector.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Turns a size that the schema has accepted, such as 64Gi, into MiB. */}}
{{- define "kvconnector.mebibytes" -}}
{{- $size := toString . }}
{{- $unit := get (dict "Gi" 1024 "Ti" 1048576) (regexFind "[A-Za-z]+" $size) | default 1 }}
{{- mul (regexFind "[0-9]+" $size | atoi) $unit }}
{{- end }}
