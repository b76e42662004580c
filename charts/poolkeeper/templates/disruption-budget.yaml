{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "poolkeeper.metadata" (dict "root" . "suffix" "") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "poolkeeper.selector" . | nindent 6 }}
{{- end }}
