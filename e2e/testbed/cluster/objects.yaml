# What the GPU Operator and KAI Scheduler would have installed.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
handler: nvidia
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kai-binder
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kai-binder
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kai-binder
subjects:
  - kind: ServiceAccount
    name: binder
    namespace: kai-scheduler
---
# KAI's admission: the runtime class for its pods, and gpu-memory as a per-container request.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: kai
spec:
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  matchConditions:
    - name: scheduled-by-kai
      expression: object.spec.?schedulerName.orValue('') == 'kai-scheduler'
  variables:
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: container
      expression: variables.annotations[?'gpu-fraction-container-name'].orValue(object.spec.containers[0].name)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >
          has(object.spec.runtimeClassName) ? [] : [JSONPatch{op: 'add', path: '/spec/runtimeClassName', value: 'nvidia'}]
    - patchType: JSONPatch
      jsonPatch:
        expression: >
          !('gpu-memory' in variables.annotations) ? [] : [JSONPatch{
            op: 'add',
            path: '/metadata/annotations/nvidia.com~1container.' + string(variables.container) + '.gpu-memory.request',
            value: string(variables.annotations['gpu-memory']) + 'Mi'
          }]
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: kai
spec:
  policyName: kai
---
# KAI's refusal of per-container sizes that contradict its pod-level ones.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kai
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  variables:
    - name: all
      expression: object.metadata.?annotations.orValue({})
    - name: limited
      expression: variables.all.exists(k, k.startsWith('nvidia.com/') && k.endsWith('.gpu-memory.limit'))
  validations:
    - expression: >
        !variables.limited || !('gpu-fraction' in variables.all) &&
        (!('gpu-memory' in variables.all) || 'gpu-memory.limit' in variables.all)
      message: KAI refuses a per-container limit beside gpu-fraction or gpu-memory
    - expression: >
        !('gpu-memory' in variables.all) || variables.all.all(k,
          !k.endsWith('.gpu-memory.request') || variables.all[k] == variables.all['gpu-memory'] + 'Mi')
      message: KAI refuses a request that differs from gpu-memory
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kai
spec:
  policyName: kai
  validationActions: [Deny]
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: configs.kai.scheduler
spec:
  group: kai.scheduler
  scope: Cluster
  names: {kind: Config, plural: configs}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
