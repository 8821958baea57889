image:
  # No image is published. Build one with `cargo xtask image`, push it to your registry, and name it here.
  repository: aliquot.local/aliquot
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For example: [{name: my-registry}]
imagePullSecrets: []

# The nodes whose GPUs are shared. This cannot change after installation.
# Your labels are added to this one; set it to null to drop it.
daemonNodeSelector:
  nvidia.com/gpu.present: "true"
daemonTolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
# The runtime class that gives the daemons the driver's files. Empty means the node's default runtime.
runtimeClassName: nvidia
# Set this to volume-mounts if NVIDIA's runtime ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers.
deviceListStrategy: envvar
# The daemons' SELinux type, on nodes that enforce SELinux.
seLinuxType: ""
# A ResourceQuota that admits the critical priority classes in this namespace. GKE refuses them without one.
priorityQuota:
  enabled: true

# Copied into the GpuFractioningConfig. `kubectl explain gpufractioningconfig.spec.fractioningAgent` lists the fields.
# For example, `unbookedContainers: Deny` hides the GPUs from containers that asked for none, except in the
# namespaces of `unbookedExemptNamespaces`.
fractioningAgent: {}
mpsDaemon: {}
# NVIDIA's name for mpsDaemon.auditLog and mpsDaemon.resources.
mpsd: {}
metricsAgent:
  enabled: true
# For example, while switching over: {gate: false}
admission: {}
# If false, MPS does not run, and sm-sharing containers are refused.
supportSmSharing: true
compute:
  # Give a container with no compute share the part of its GPU that its memory request is.
  shareFromMemory: false
  # Refuse a container whose share cannot be given in full, rather than run it on less.
  strict: false
  # Make time shares floors, and honour the latency class. Both can slow a container's neighbours.
  guarantees: false

# Fractions under the stock scheduler, through Dynamic Resource Allocation. See docs/stock-scheduler.md.
dra:
  enabled: false
  # The nodes that this scheduler books. Empty means all. NVIDIA's device plugin must be off there.
  nodeSelector: {}
  # The CDI kind that names a GPU. This one needs the runtime class, and any other a CDI spec on the node.
  deviceKind: runtime.nvidia.com/gpu
  # Let pods that ask for nvidia.com/gpu have whole GPUs of those nodes.
  extendedResource: false
  kubeletFolder: /var/lib/kubelet

# A ServiceMonitor, a PodMonitor, and alerting and recording rules, for the Prometheus Operator.
prometheus:
  enabled: false
  interval: 30s
  scrapeTimeout: 10s
  additionalLabels: {}
grafanaDashboard:
  enabled: false

# Keeps tenants' pods from the ports of the agent, and from those of the operator if apiServer is given.
# Both lists hold NetworkPolicy peers. See docs/security.md.
networkPolicy:
  enabled: false
  # Where the API server's calls come from. For example: [{ipBlock: {cidr: 10.0.0.0/28}}]
  apiServer: []
  # Who may scrape metrics. For example: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  monitoring: []

# text or json, for the operator and the daemons.
logFormat: text
# Lets the daemons use OpenShift's privileged SCC, gives them and their files the SELinux labels that they need
# there, and leaves the operator's user to OpenShift.
openshift:
  enabled: false

# The operator's own pods. Each serves admission, and one leads.
replicaCount: 2
leaderElect: true
# Of each admission certificate. The operator makes the next one halfway through.
certificateLifetime: 2160h
metrics:
  enabled: true
  port: 8080
logLevel: info
priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations: []
affinity: {}
# Empty means requests of 10m and 64Mi, and limits of 2 cores and 1Gi. NVIDIA's resources.operator works too.
resources: {}
# Annotations for the operator's ServiceAccount, and for the daemons'.
serviceAccount:
  annotations: {}
daemonServiceAccount:
  annotations: {}
