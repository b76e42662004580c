{{- /* Templates, because Helm never upgrades crds/. Kept, because deleting a CRD deletes every object of its kind. */ -}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (include "poolkeeper.keep" $ | fromYaml) }}
{{- $_ := set $crd.metadata "labels" (include "poolkeeper.labels" $ | fromYaml) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
