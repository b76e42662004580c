{{- /* A Role in each listed namespace, or else one ClusterRole. */ -}}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- include "poolkeeper.boundRole" (dict "root" $ "namespace" $namespace "suffix" "") }}
  # patch is for the finalizer.
  - apiGroups: [poolkeeper.dev]
    resources: [elasticpools, arrayjobs]
    verbs: [get, list, watch, patch]
  - apiGroups: [poolkeeper.dev]
    resources: [batchquotas]
    verbs: [get, list, watch]
  - apiGroups: [poolkeeper.dev]
    resources: [elasticpools/status, arrayjobs/status, batchquotas/status]
    verbs: [patch]
  - apiGroups: [poolkeeper.dev]
    resources: [batchusages]
    verbs: [get, list, create, update, delete]
  # For ttlSecondsAfterFinished, and for a deleted namespace that a stuck pod holds up.
  - apiGroups: [poolkeeper.dev]
    resources: [elasticpools, arrayjobs]
    verbs: [delete]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # Sheets, files and their copies, the ledgers and records of large jobs, and the output of pods.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, update, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
{{- end }}
