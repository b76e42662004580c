{{- /* Fair share, quotas and usage go by a job's owner, so it must be true and must stay. */ -}}
{{- if dig "enabled" true (.Values.admissionPolicy | default dict) }}
{{- $policy := printf "%s.%s.owners" .Release.Namespace (include "poolkeeper.name" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels: {{- include "poolkeeper.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector: {{- include "poolkeeper.servedNamespaces" . | nindent 6 }}
    resourceRules:
      # Not arrayjobs/status: the API server drops any change that such a write makes to annotations.
      - apiGroups: [poolkeeper.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [arrayjobs]
  variables:
    - name: owner
      expression: object.metadata.?annotations[?'poolkeeper.dev/owner']
    - name: oldOwner
      expression: oldObject.metadata.?annotations[?'poolkeeper.dev/owner']
    - name: mayNameAnyOwner
      expression: {{ include "poolkeeper.mayNameAnyOwner" . | toJson }}
  validations:
    - expression: >-
        request.operation != 'CREATE' || !variables.owner.hasValue() ||
        variables.owner.value() == request.userInfo.username || variables.mayNameAnyOwner
      messageExpression: >-
        'a job\'s owner is the user who creates it; set the annotation poolkeeper.dev/owner to "' +
        request.userInfo.username + '", or leave it out. To restore a backup, ask an admin to add you to ' +
        'the chart\'s admissionPolicy.mayNameAnyOwner'
      reason: Forbidden
    - expression: request.operation != 'UPDATE' || variables.owner == variables.oldOwner
      messageExpression: >-
        'a job\'s owner can\'t change; ' + (variables.oldOwner.hasValue() ?
        'keep the annotation poolkeeper.dev/owner as "' + variables.oldOwner.value() + '"' :
        'leave the annotation poolkeeper.dev/owner out') + ', or create a new job'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels: {{- include "poolkeeper.labels" . | nindent 4 }}
spec:
  policyName: {{ $policy }}
  validationActions: [Deny]
{{- end }}
