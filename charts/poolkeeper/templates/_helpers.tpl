{{- define "poolkeeper.name" -}}
{{- $name := contains "poolkeeper" .Release.Name | ternary .Release.Name (printf "%s-poolkeeper" .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside the release's namespace, where two releases of one name would collide. */}}
{{- define "poolkeeper.qualifiedName" -}}
{{ .Release.Namespace }}:{{ include "poolkeeper.name" . }}
{{- end }}

{{- define "poolkeeper.selector" -}}
app.kubernetes.io/name: poolkeeper
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "poolkeeper.labels" -}}
{{ include "poolkeeper.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | trimAll "-_." }}
{{- end }}

{{/* Takes the root context, a suffix for the name and, optionally, more labels. */}}
{{- define "poolkeeper.metadata" -}}
name: {{ include "poolkeeper.name" .root }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "poolkeeper.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "poolkeeper.subjects" -}}
- kind: ServiceAccount
  name: {{ include "poolkeeper.name" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/*
Binds the operator to a Role in a namespace, or to a ClusterRole if that is empty. The role's rules must follow.
Takes the root context, the namespace and a suffix for the name.
*/}}
{{- define "poolkeeper.boundRole" }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $name := print (include "poolkeeper.qualifiedName" .root) .suffix }}
{{- $metadata := dict "name" $name "labels" (include "poolkeeper.labels" .root | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects: {{- include "poolkeeper.subjects" .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
{{- end }}

{{/* Annotations for what must outlive the release. Argo CD takes Helm's for Delete=false, and would still prune. */}}
{{- define "poolkeeper.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}

{{/*
A CEL expression: the request is from a user in admissionPolicy.mayNameAnyOwner.
A JSON list of strings is also a CEL one, so no name can be read as code.
The default is repeated here, because `helm upgrade --reuse-values` brings no values that the earlier chart lacked.
*/}}
{{- define "poolkeeper.mayNameAnyOwner" -}}
{{- $velero := list "system:serviceaccount:velero:velero" "system:serviceaccount:velero:velero-server" -}}
{{- $users := dig "mayNameAnyOwner" $velero (.Values.admissionPolicy | default dict) -}}
{{- printf "request.userInfo.username in %s" (toJson $users) -}}
{{- end }}

{{/* Keeps an admission policy out of the namespaces that another release may serve. */}}
{{- define "poolkeeper.servedNamespaces" -}}
{{- with .Values.namespaces -}}
matchExpressions:
  - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
{{- else -}}
{}
{{- end }}
{{- end }}
