{{- $annotations := deepCopy .Values.serviceAccount.annotations }}
{{- with .Values.identity.azure.clientId }}{{ $_ := set $annotations "azure.workload.identity/client-id" . }}{{ end }}
{{- with .Values.identity.azure.tenantId }}{{ $_ := set $annotations "azure.workload.identity/tenant-id" . }}{{ end }}
{{- with .Values.identity.google.serviceAccount }}{{ $_ := set $annotations "iam.gke.io/gcp-service-account" . }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "poolkeeper.metadata" (dict "root" . "suffix" "") | nindent 2 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
