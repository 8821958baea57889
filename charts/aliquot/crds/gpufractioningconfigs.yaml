# Generated from the aliquot-crds crate by `cargo xtask crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpufractioningconfigs.gpu-fractioning.kai.scheduler
spec:
  group: gpu-fractioning.kai.scheduler
  names:
    categories:
    - aliquot
    kind: GpuFractioningConfig
    plural: gpufractioningconfigs
    shortNames:
    - gpufc
    singular: gpufractioningconfig
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=='FractiondReady')].reason
      name: Agents
      type: string
    - jsonPath: .status.conditions[?(@.type=='MpsdReady')].reason
      name: MPS
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=='DriverUpgradeInProgress')].reason
      name: Upgrade
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Which nodes share their GPUs, and how the node daemons run there.
        properties:
          spec:
            description: The settings of the whole installation.
            properties:
              admission:
                default:
                  binders:
                  - system:serviceaccount:kai-scheduler:binder
                  enabled: true
                  gate: true
                description: The checks and changes that the operator makes to fractional pods as they are submitted.
                properties:
                  binders:
                    default:
                    - system:serviceaccount:kai-scheduler:binder
                    description: The users that may write a devices annotation.
                    items:
                      type: string
                    type: array
                  enabled:
                    default: true
                    description: If false, the API server never calls the operator, and nothing below applies.
                    type: boolean
                  gate:
                    default: true
                    description: Keep a fractional container from starting unless the agent has adjusted it.
                    type: boolean
                type: object
              compute:
                default:
                  guarantees: false
                  shareFromMemory: false
                  strict: false
                description: Compute shares.
                properties:
                  guarantees:
                    default: false
                    description: Make time shares floors, and honour the latency class. The label aliquot.dev/compute-guarantees overrides it.
                    type: boolean
                  shareFromMemory:
                    default: false
                    description: Give a container that asks for no share the part of its GPU that its memory request is.
                    type: boolean
                  strict:
                    default: false
                    description: Refuse a container whose share cannot be given in full, rather than run it on less.
                    type: boolean
                type: object
              deviceListStrategy:
                default: envvar
                description: 'How containers ask for their GPUs: volume-mounts where NVIDIA''s runtime ignores `NVIDIA_VISIBLE_DEVICES`.'
                enum:
                - envvar
                - volume-mounts
                type: string
              dra:
                default:
                  deviceKind: runtime.nvidia.com/gpu
                  enabled: false
                  extendedResource: false
                  kubeletFolder: /var/lib/kubelet
                  nodeSelector: {}
                description: Fractions under the stock scheduler, through Dynamic Resource Allocation.
                properties:
                  deviceKind:
                    default: runtime.nvidia.com/gpu
                    description: The CDI kind that names a GPU. The default needs NVIDIA's runtime class, and any other a CDI spec on the node.
                    pattern: ^[a-zA-Z][-a-zA-Z0-9_.]*/[a-zA-Z][-a-zA-Z0-9_.]*$
                    type: string
                  enabled:
                    default: false
                    description: Give fractional pods of the default scheduler a resource claim.
                    type: boolean
                  extendedResource:
                    default: false
                    description: Let pods that ask for nvidia.com/gpu have whole GPUs of those nodes. It needs the gate `DRAExtendedResource`.
                    type: boolean
                  kubeletFolder:
                    default: /var/lib/kubelet
                    description: The kubelet's root folder on the nodes.
                    pattern: ^(/[^/]+)+/?$
                    type: string
                  nodeSelector:
                    additionalProperties:
                      type: string
                    default: {}
                    description: The labels of the nodes whose GPUs that scheduler books. Empty means every node that runs the daemons.
                    type: object
                type: object
              fractioningAgent:
                default:
                  annotationPrefix: nvidia.com/container.
                  backend: Auto
                  eviction: Enforce
                  failOpen: false
                  health: Report
                  logLevel: info
                  maxRetries: 0
                  nriSocketPath: /var/run/nri/nri.sock
                  readinessPort: 8093
                  reclaim: Evict
                  retroactiveEnforcement: true
                  retryInterval: 5s
                  stableThreshold: 5m
                  stateFolder: /var/lib/aliquot
                  unbookedContainers: Report
                  unbookedExemptNamespaces:
                  - kube-system
                  - gpu-operator
                  - nvidia-gpu-operator
                  - kai-resource-reservation
                  watchdog: Enforce
                description: The node agent, which adjusts fractional containers as they are created.
                properties:
                  annotationPrefix:
                    default: nvidia.com/container.
                    description: What precedes the container's name in an annotation key. KAI knows only the default.
                    type: string
                  backend:
                    default: Auto
                    description: The back end to use. The label aliquot.dev/backend overrides it on a node.
                    enum:
                    - Auto
                    - Driver
                    - Guard
                    type: string
                  criSocketPath:
                    description: Kept for objects written for NVIDIA's operator. The agent needs no CRI socket.
                    nullable: true
                    type: string
                  eviction:
                    default: Enforce
                    description: What to do about bursters when a request cannot be met. The label aliquot.dev/eviction overrides it.
                    enum:
                    - Enforce
                    - Report
                    type: string
                  failOpen:
                    default: false
                    description: Start a container whose annotations are invalid. With a bad memory value it then has no limit.
                    type: boolean
                  health:
                    default: Report
                    description: What to do about a sick GPU. The label aliquot.dev/health overrides it.
                    enum:
                    - Report
                    - Cordon
                    type: string
                  logLevel:
                    default: info
                    description: The least severe messages to log.
                    enum:
                    - debug
                    - info
                    - warn
                    - error
                    type: string
                  maxRetries:
                    default: 0
                    description: The failed attempts in a row after which the agent exits. 0 means no limit.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  nriSocketPath:
                    default: /var/run/nri/nri.sock
                    description: The container runtime's NRI socket on the node.
                    pattern: ^(/[^/]+){2,}$
                    type: string
                  readinessPort:
                    default: 8093
                    description: The port of the agent's readiness endpoint.
                    format: uint16
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                  reclaim:
                    default: Evict
                    description: 'What happens to the burst of a container whose annotations do not say: Evict, or Spill to host memory.'
                    enum:
                    - Evict
                    - Spill
                    type: string
                  resources:
                    description: The agent's resources, in place of the default ones.
                    nullable: true
                    properties:
                      claims:
                        description: |-
                          Claims lists the names of resources, defined in spec.resourceClaims, that are used by this container.

                          This field depends on the DynamicResourceAllocation feature gate.

                          This field is immutable. It can only be set for containers.
                        items:
                          description: ResourceClaim references one entry in PodSpec.ResourceClaims.
                          properties:
                            name:
                              description: Name must match the name of one entry in pod.spec.resourceClaims of the Pod where this field is used. It makes that resource available inside a container.
                              type: string
                            request:
                              description: Request is the name chosen for a request in the referenced claim. If empty, everything from the claim is made available, otherwise only the result of this request.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      limits:
                        additionalProperties:
                          description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                          x-kubernetes-int-or-string: true
                        description: 'Limits describes the maximum amount of compute resources allowed. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/'
                        type: object
                      requests:
                        additionalProperties:
                          description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                          x-kubernetes-int-or-string: true
                        description: 'Requests describes the minimum amount of compute resources required. If Requests is omitted for a container, it defaults to Limits if that is explicitly specified, otherwise to an implementation-defined value. Requests cannot exceed Limits. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/'
                        type: object
                    type: object
                  retroactiveEnforcement:
                    default: true
                    description: Stop a fractional container that started without its limit. If false, only report it.
                    type: boolean
                  retryInterval:
                    default: 5s
                    description: The longest wait between attempts to connect to NRI.
                    pattern: ^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                    type: string
                  seLinuxFileLabel:
                    description: The SELinux label to give that folder, so that containers may use their files in it.
                    nullable: true
                    type: string
                  stableThreshold:
                    default: 5m
                    description: How long a connection must last to reset the count of attempts.
                    pattern: ^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                    type: string
                  stateFolder:
                    default: /var/lib/aliquot
                    description: The node's folder for grants, the guard and the hook. It must not be mounted noexec.
                    pattern: ^(/[^/]+){2,}$
                    type: string
                  unbookedContainers:
                    default: Report
                    description: Deny hides the GPUs from containers with no fraction whose `NVIDIA_VISIBLE_DEVICES` would be all.
                    enum:
                    - Report
                    - Deny
                    type: string
                  unbookedExemptNamespaces:
                    default:
                    - kube-system
                    - gpu-operator
                    - nvidia-gpu-operator
                    - kai-resource-reservation
                    description: The namespaces that Deny leaves alone. The agent's own is always exempt.
                    items:
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    type: array
                  watchdog:
                    default: Enforce
                    description: What to do about a container that NVML shows above its limit. The label aliquot.dev/watchdog overrides it.
                    enum:
                    - Enforce
                    - Report
                    type: string
                type: object
              logFormat:
                default: text
                description: How log lines are written.
                enum:
                - text
                - json
                type: string
              metricsAgent:
                description: The agent's Prometheus endpoint.
                nullable: true
                properties:
                  address:
                    default: :2112
                    description: Where to listen, as HOST:PORT or :PORT.
                    pattern: ^(\[[0-9a-fA-F:]+\]|[0-9.]*):[0-9]{1,5}$
                    type: string
                  enabled:
                    default: false
                    description: Serve metrics.
                    type: boolean
                  logLevel:
                    description: Kept for objects written for NVIDIA's operator. The agent serves the metrics, at its own log level.
                    enum:
                    - debug
                    - info
                    - warn
                    - error
                    - null
                    nullable: true
                    type: string
                  metricNames:
                    default:
                      gpuMemoryUsedBytes: ''
                      gpuSmUtilizationPercent: ''
                      gpuSmUtilizationPercentNormalized: ''
                    description: Other names for the three per-pod metrics. An empty one means the default.
                    properties:
                      gpuMemoryUsedBytes:
                        default: ''
                        description: For the memory in use.
                        pattern: ^([a-zA-Z_:][a-zA-Z0-9_:]*)?$
                        type: string
                      gpuSmUtilizationPercent:
                        default: ''
                        description: For the SM utilization.
                        pattern: ^([a-zA-Z_:][a-zA-Z0-9_:]*)?$
                        type: string
                      gpuSmUtilizationPercentNormalized:
                        default: ''
                        description: For the SM utilization over the pod's part of the GPU.
                        pattern: ^([a-zA-Z_:][a-zA-Z0-9_:]*)?$
                        type: string
                    type: object
                  path:
                    default: /metrics
                    description: The path of the metrics.
                    pattern: ^/[A-Za-z0-9_./-]*$
                    type: string
                  volumeMounts:
                    description: Where the agent mounts them.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumes:
                    description: Volumes to add to the agent's pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                type: object
              mpsDaemon:
                default:
                  auditLog: false
                  backoff: 5s
                  enabled: true
                  gracefulStopDelay: 60s
                  logLevel: info
                  maxRetries: 0
                  probeInterval: 10s
                  probeTimeout: 20s
                  stableThreshold: 5m
                description: The supervisor of MPS, which sm-sharing containers run under.
                properties:
                  auditLog:
                    default: false
                    description: Have MPS log its memory accounting, on driver r615 and later.
                    type: boolean
                  backoff:
                    default: 5s
                    description: The longest wait before MPS is started again.
                    pattern: ^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                    type: string
                  enabled:
                    default: true
                    description: Run the supervisor. If false, sm-sharing containers are refused.
                    type: boolean
                  gracefulStopDelay:
                    default: 60s
                    description: How long MPS waits for its clients when it is stopped.
                    pattern: ^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                    type: string
                  logLevel:
                    default: info
                    description: The least severe messages to log.
                    enum:
                    - debug
                    - info
                    - warn
                    - error
                    type: string
                  maxRetries:
                    default: 0
                    description: The restarts in a row after which the supervisor exits. 0 means no limit.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  probeInterval:
                    default: 10s
                    description: How often MPS is checked while a container needs it.
                    pattern: ^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                    type: string
                  probeTimeout:
                    default: 20s
                    description: How long a check may take. MPS is restarted after two failures in a row.
                    pattern: ^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                    type: string
                  resources:
                    description: The supervisor's resources, in place of the default ones. MPS takes about 50Mi of memory for each GPU.
                    nullable: true
                    properties:
                      claims:
                        description: |-
                          Claims lists the names of resources, defined in spec.resourceClaims, that are used by this container.

                          This field depends on the DynamicResourceAllocation feature gate.

                          This field is immutable. It can only be set for containers.
                        items:
                          description: ResourceClaim references one entry in PodSpec.ResourceClaims.
                          properties:
                            name:
                              description: Name must match the name of one entry in pod.spec.resourceClaims of the Pod where this field is used. It makes that resource available inside a container.
                              type: string
                            request:
                              description: Request is the name chosen for a request in the referenced claim. If empty, everything from the claim is made available, otherwise only the result of this request.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      limits:
                        additionalProperties:
                          description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                          x-kubernetes-int-or-string: true
                        description: 'Limits describes the maximum amount of compute resources allowed. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/'
                        type: object
                      requests:
                        additionalProperties:
                          description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                          x-kubernetes-int-or-string: true
                        description: 'Requests describes the minimum amount of compute resources required. If Requests is omitted for a container, it defaults to Limits if that is explicitly specified, otherwise to an implementation-defined value. Requests cannot exceed Limits. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/'
                        type: object
                    type: object
                  stableThreshold:
                    default: 5m
                    description: How long MPS must run to reset the count of restarts.
                    pattern: ^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$
                    type: string
                type: object
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels of the nodes that run the daemons. To change it, delete the object and create it again.
                type: object
                x-kubernetes-validations:
                - message: nodeSelector is immutable
                  rule: self == oldSelf
              runtimeClassName:
                description: The runtime class that gives the daemons the driver's files. Absent means nvidia; empty means none.
                nullable: true
                type: string
              seLinuxType:
                description: The daemons' SELinux type, on nodes that enforce SELinux. It must let them act as the host's own programs.
                nullable: true
                type: string
              tolerations:
                description: The daemons' tolerations.
                items:
                  description: The pod this Toleration is attached to tolerates any taint that matches the triple <key,value,effect> using the matching operator <operator>.
                  properties:
                    effect:
                      description: Effect indicates the taint effect to match. Empty means match all taint effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                      type: string
                    key:
                      description: Key is the taint key that the toleration applies to. Empty means match all taint keys. If the key is empty, operator must be Exists; this combination means to match all values and all keys.
                      type: string
                    operator:
                      description: Operator represents a key's relationship to the value. Valid operators are Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so that a pod can tolerate all taints of a particular category.
                      type: string
                    tolerationSeconds:
                      description: TolerationSeconds represents the period of time the toleration (which must be of effect NoExecute, otherwise this field is ignored) tolerates the taint. By default, it is not set, which means tolerate the taint forever (do not evict). Zero and negative values will be treated as 0 (evict immediately) by the system.
                      format: int64
                      type: integer
                    value:
                      description: Value is the taint value the toleration matches to. If the operator is Exists, the value should be empty, otherwise just a regular string.
                      type: string
                  type: object
                type: array
            required:
            - nodeSelector
            type: object
          status:
            description: How the daemons are.
            nullable: true
            properties:
              conditions:
                default: []
                description: |-
                  `Ready`, `FractiondReady` and `MpsdReady` for the two DaemonSets, and `DriverUpgradeInProgress`. With DRA,
                  also `DraReady` and `ExtendedResourceReady`.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                description: The generation that the conditions describe.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: GpuFractioningConfig
        type: object
        x-kubernetes-validations:
        - message: the object must be named 'default'
          rule: self.metadata.name == 'default'
    served: true
    storage: true
    subresources:
      status: {}
