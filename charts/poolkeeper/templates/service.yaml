apiVersion: v1
kind: Service
metadata:
  {{- include "poolkeeper.metadata" (dict "root" . "suffix" "-metrics") | nindent 2 }}
spec:
  selector: {{- include "poolkeeper.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}
