{{- /* None may write status or usage: they hold the ledger and the spend, which the operator trusts. */ -}}
{{- $read := list "get" "list" "watch" }}
{{- $write := concat $read (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $verbs := dict "view" $read "edit" $write }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "poolkeeper.qualifiedName" $ }}-{{ $role }}
  labels:
    {{- include "poolkeeper.labels" $ | nindent 4 }}
    {{- if $.Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- end }}
rules:
  - apiGroups: [poolkeeper.dev]
    resources: [elasticpools, arrayjobs]
    verbs: {{ toJson $verbs }}
  # As with a ResourceQuota, those whom a quota limits may not write it.
  - apiGroups: [poolkeeper.dev]
    resources: [batchquotas, batchusages]
    verbs: {{ toJson $read }}
{{- end }}
{{- /* To let some people choose what may be spent, and others run jobs within that. */}}
{{- range $role, $resource := dict "jobs" "arrayjobs" "pools" "elasticpools" "quotas" "batchquotas" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "poolkeeper.qualifiedName" $ }}-{{ $role }}
  labels: {{- include "poolkeeper.labels" $ | nindent 4 }}
rules:
  - apiGroups: [poolkeeper.dev]
    resources: [elasticpools, arrayjobs, batchquotas, batchusages]
    verbs: {{ toJson $read }}
  - apiGroups: [poolkeeper.dev]
    resources: [{{ $resource }}]
    verbs: {{ toJson $write }}
  {{- if eq $role "jobs" }}
  # Sheets and files, and the records of large jobs.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, update, patch, delete]
  {{- end }}
{{- end }}
