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

# Copied into the GpuFractioningConfig. `kubectl explain gpufractioningconfig.spec.fractioningAgent` lists the fields.
fractioningAgent: {}
mpsDaemon: {}
# If false, MPS does not run, and sm-sharing containers are refused.
supportSmSharing: true
compute:
  # Give a container with no compute share the part of its GPU that its memory request is.
  shareFromMemory: false
  # Refuse a container whose share cannot be given in full, rather than run it on less.
  strict: false

# The operator's own pod.
logLevel: info
nodeSelector: {}
tolerations: []
affinity: {}
resources:
  requests:
    cpu: 10m
    memory: 64Mi
