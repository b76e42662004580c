{{- /* Neither may write status: it holds the ledger, which the operator trusts. */ -}}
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
{{- end }}
