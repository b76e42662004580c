{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "poolkeeper.metadata" (dict "root" $ "suffix" "-dashboard" "labels" .labels) | nindent 2 }}
data:
  poolkeeper.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
