{{- if not .Values.localPools.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "poolkeeper.metadata" (dict "root" . "suffix" "-lease") | nindent 2 }}
rules:
  # RBAC can't limit create to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "poolkeeper.name" . }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "poolkeeper.metadata" (dict "root" . "suffix" "-lease") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "poolkeeper.name" . }}-lease
subjects: {{- include "poolkeeper.subjects" . | nindent 2 }}
{{- end }}
