{{- /*
A namespace that is deleted takes the operator's Role with it, while its pools and jobs still have our finalizer.
These rights outlast it. The admission policy keeps the writes to the served namespaces.
Quotas are here because the operator lists them together with pools and jobs.
*/ -}}
{{- if and .Values.namespaces (dig "namespaceCleanup" true .Values.rbac) }}
{{- include "poolkeeper.boundRole" (dict "root" . "namespace" "" "suffix" "-namespace-cleanup") }}
  - apiGroups: [poolkeeper.dev]
    resources: [elasticpools, arrayjobs]
    verbs: [get, list, watch, patch]
  - apiGroups: [poolkeeper.dev]
    resources: [batchquotas]
    verbs: [get, list, watch]
  - apiGroups: [poolkeeper.dev]
    resources: [elasticpools/status, arrayjobs/status, batchquotas/status]
    verbs: [patch]
{{- end }}
