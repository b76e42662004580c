{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "poolkeeper.metadata" (dict "root" $ "suffix" "" "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "poolkeeper.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .interval }}
      # The metrics' namespace label is the pool's, not the operator's.
      honorLabels: true
{{- end }}
{{- end }}
