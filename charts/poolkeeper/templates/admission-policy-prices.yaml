{{- /* A budget is counted at the pools' prices, so only those who could raise it may decide them. */ -}}
{{- if dig "enabled" true (.Values.admissionPolicy | default dict) }}
{{- $policy := printf "%s.%s.prices" .Release.Namespace (include "poolkeeper.name" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels: {{- include "poolkeeper.labels" . | nindent 4 }}
spec:
  # The API server can take 30 s to find a new paramKind. Meanwhile Fail would refuse every write to a pool, even to its
  # finalizer. Ignore also lets a request through if an expression fails, so read optional fields with `?`.
  failurePolicy: Ignore
  paramKind: {apiVersion: poolkeeper.dev/v1alpha1, kind: BatchQuota}
  matchConstraints:
    namespaceSelector: {{- include "poolkeeper.servedNamespaces" . | nindent 6 }}
    resourceRules:
      - apiGroups: [poolkeeper.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [elasticpools]
  matchConditions:
    - name: has-a-budget
      expression: params.?spec.?budget.hasValue()
    - name: not-a-restore
      expression: {{ printf "!(%s)" (include "poolkeeper.mayNameAnyOwner" .) | toJson }}
  variables:
    # A task pays for its share of `node`. A backend's block chooses the machines that the prices are meant for.
    - name: changed
      expression: >-
        ['prices', 'node', 'capacity', 'azure', 'google', 'kubernetes'].filter(field,
        dyn(object.spec)[?field] != dyn(oldObject.spec)[?field])
    - name: mayUpdateQuotas
      expression: >-
        authorizer.group('poolkeeper.dev').resource('batchquotas').namespace(request.namespace).check('update').allowed()
  validations:
    - expression: request.operation != 'CREATE' || variables.mayUpdateQuotas
      messageExpression: >-
        'the budget of BatchQuota ' + params.metadata.name + ' is counted at the pools\' prices, so only a user who ' +
        'may update BatchQuotas in this namespace may create a pool; ask one to, or use a pool that exists'
      reason: Forbidden
    - expression: request.operation != 'UPDATE' || size(variables.changed) == 0 || variables.mayUpdateQuotas
      messageExpression: >-
        'the budget of BatchQuota ' + params.metadata.name + ' is counted at the pools\' prices, so only a user who ' +
        'may update BatchQuotas in this namespace may change spec.' + variables.changed.join(' or spec.') +
        '; ask one to, or leave that as it is'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels: {{- include "poolkeeper.labels" . | nindent 4 }}
spec:
  policyName: {{ $policy }}
  # With no namespace, this selects every BatchQuota in the pool's.
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
  validationActions: [Deny]
{{- end }}
