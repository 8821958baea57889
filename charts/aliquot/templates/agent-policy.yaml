# An agent's token names its node. RBAC cannot tie a write to that name, and this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-agent
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [aliquot.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [gpunodes, gpunodes/status]
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:aliquot-agent'
  validations:
    - expression: request.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may write only the GpuNode of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-agent
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  policyName: aliquot-agent
  validationActions: [Deny]
