# Generated from charts/aliquot by `cargo xtask crds`. Do not edit.
---
# Source: aliquot/templates/quota.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: aliquot-critical-pods
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  # It is here to permit these classes, not to limit them.
  hard:
    pods: 100k
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-cluster-critical, system-node-critical]
---
# Source: aliquot/templates/operator.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aliquot-operator
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: aliquot-operator
---
# Source: aliquot/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aliquot-operator
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
---
# Source: aliquot/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aliquot-agent
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
---
# Source: aliquot/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aliquot-mps
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
---
# Source: aliquot/templates/operator.yaml
apiVersion: v1
kind: Secret
metadata:
  name: aliquot-admission
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
---
# Source: aliquot/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-operator
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [gpu-fractioning.kai.scheduler]
    resources: [gpufractioningconfigs]
    # The patch is an annotation, with which any replica tells the leader that Aliquot is being removed.
    verbs: [get, list, watch, patch]
  - apiGroups: [gpu-fractioning.kai.scheduler]
    resources: [gpufractioningconfigs/status]
    verbs: [patch]
  - apiGroups: [aliquot.dev]
    resources: [gpunodes]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [aliquot.dev]
    resources: [gpufractions]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [aliquot.dev]
    resources: [gpufractions/status]
    verbs: [patch]
  - apiGroups: [aliquot.dev]
    resources: [gpufractionpolicies]
    verbs: [get, list, watch]
  - apiGroups: [aliquot.dev]
    resources: [gpufractionpolicies/status]
    verbs: [update]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [aliquot-admission]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [nvidia.com]
    resources: [clusterpolicies]
    verbs: [list]
  # Also without DRA, to remove them once it has been turned off.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    resourceNames: [gpu.aliquot.dev, sm-sharing.gpu.aliquot.dev]
    verbs: [delete]
---
# Source: aliquot/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-agent
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
rules:
  - apiGroups: [aliquot.dev]
    resources: [gpunodes]
    verbs: [list, watch]
  # To tell an uninstallation from a restart.
  - apiGroups: [gpu-fractioning.kai.scheduler]
    resources: [gpufractioningconfigs]
    verbs: [list, watch]
  - apiGroups: [aliquot.dev]
    resources: [gpunodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: aliquot/templates/rbac.yaml
# Whoever may view a namespace may view its fractions, its policies and its live figures.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
rules:
  - apiGroups: [aliquot.dev]
    resources: [gpufractions, gpufractionpolicies]
    verbs: [get, list, watch]
  - apiGroups: [aliquot.dev]
    resources: [gpuusagereviews]
    verbs: [create]
---
# Source: aliquot/templates/rbac.yaml
# Bind this to whoever may raise the request of a running pod, which passes by KAI's quota.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-resize
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
rules:
  - apiGroups: [aliquot.dev]
    resources: [gpufractions/request]
    verbs: [update]
---
# Source: aliquot/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: aliquot-operator
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: aliquot-operator
subjects:
  - kind: ServiceAccount
    name: aliquot-operator
    namespace: aliquot
---
# Source: aliquot/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: aliquot-agent
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: aliquot-agent
subjects:
  - kind: ServiceAccount
    name: aliquot-agent
    namespace: aliquot
---
# Source: aliquot/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot-operator
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [aliquot-agent, aliquot-mps, aliquot-standby]
    verbs: [create, patch, update, delete]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [aliquot-admission]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [aliquot-operator]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # To replace an MPS pod that has no clients.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
# Source: aliquot/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aliquot-operator
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: aliquot-operator
subjects:
  - kind: ServiceAccount
    name: aliquot-operator
    namespace: aliquot
---
# Source: aliquot/templates/operator.yaml
apiVersion: v1
kind: Service
metadata:
  name: aliquot-admission
  namespace: aliquot
  labels:
    app.kubernetes.io/name: aliquot-operator
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  selector:
    app.kubernetes.io/name: aliquot-operator
  ports:
    - {name: admission, port: 443, targetPort: admission}
    - {name: metrics, port: 8080, targetPort: metrics}
---
# Source: aliquot/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aliquot-operator
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
  selector:
    matchLabels:
      app.kubernetes.io/name: aliquot-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aliquot-operator
        app.kubernetes.io/part-of: aliquot
        app.kubernetes.io/instance: aliquot
    spec:
      serviceAccountName: aliquot-operator
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        # A second key for zones would turn both off on nodes that have no zone.
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: aliquot-operator
      
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: "aliquot.local/aliquot:0.2.0"
          imagePullPolicy: IfNotPresent
          command: [aliquot-operator]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              cpu: "2"
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          args:
            - run
            - --namespace=aliquot
            - --image=aliquot.local/aliquot:0.2.0
            - --image-pull-policy=IfNotPresent
            - --leader-elect=true
            - --metrics-port=8080
            - --certificate-lifetime=2160h
            - --log-level=info
            - --log-format=text
          ports:
            - {name: admission, containerPort: 9443}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: 8081}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8081}
            timeoutSeconds: 5
---
# Source: aliquot/templates/config.yaml
apiVersion: gpu-fractioning.kai.scheduler/v1alpha1
kind: GpuFractioningConfig
metadata:
  name: default
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  nodeSelector:
    nvidia.com/gpu.present: "true"
  runtimeClassName: "nvidia"
  tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  deviceListStrategy: envvar
  logFormat: text
  metricsAgent:
    enabled: true
  compute:
    guarantees: false
    shareFromMemory: false
    strict: false
  dra:
    deviceKind: runtime.nvidia.com/gpu
    enabled: false
    extendedResource: false
    kubeletFolder: /var/lib/kubelet
    nodeSelector: {}
---
# Source: aliquot/templates/operator.yaml
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: aliquot-operator
  namespace: aliquot
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
---
# Source: aliquot/templates/agent-policy.yaml
# An agent's token names its node. RBAC cannot tie a write to that name, and this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-agent
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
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
      expression: request.userInfo.username == 'system:serviceaccount:aliquot:aliquot-agent'
  validations:
    - expression: request.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may write only the GpuNode of its own node
---
# Source: aliquot/templates/review-policy.yaml
# Viewers may create a GpuUsageReview. This keeps them from storing one, also while the operator is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-usage-reviews
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [aliquot.dev]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [gpuusagereviews]
  validations:
    - expression: request.?dryRun.orValue(false)
      message: a GpuUsageReview is never stored; create it with --dry-run=server, or use kubectl aliquot top
---
# Source: aliquot/templates/agent-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-agent
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  policyName: aliquot-agent
  validationActions: [Deny]
---
# Source: aliquot/templates/review-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-usage-reviews
  labels:
    app.kubernetes.io/part-of: aliquot
    app.kubernetes.io/instance: aliquot
spec:
  policyName: aliquot-usage-reviews
  validationActions: [Deny]
