# Generated from the aliquot-crds crate by `cargo xtask crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.aliquot.dev
spec:
  group: aliquot.dev
  names:
    categories:
    - aliquot
    kind: GpuNode
    plural: gpunodes
    shortNames:
    - gpun
    singular: gpunode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Reason
      type: string
    - jsonPath: .status.driverVersion
      name: Driver
      type: string
    - jsonPath: .status.backend
      name: Backend
      type: string
    - jsonPath: .status.booked
      name: Booked
      type: string
    - jsonPath: .status.memory
      name: Memory
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=='MpsReady')].reason
      name: MPS
      priority: 1
      type: string
    - jsonPath: .status.gpus[0].model
      name: Model
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The GPUs of the node with the same name, and the fractions granted on them.
        properties:
          spec:
            description: The settings for this node, which the operator takes from the config object and the node's labels.
            properties:
              backend:
                default: Auto
                description: The back end to use. Auto takes Driver where its proof passes, and otherwise Guard.
                enum:
                - Auto
                - Driver
                - Guard
                type: string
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
              dra:
                default: Disabled
                description: |-
                  Whether the stock scheduler books the node's GPUs. It may not while NVIDIA's device plugin gives them out too.
                  Once that plugin has been removed, it may as soon as the plugin's pods have ended.
                enum:
                - Disabled
                - Enabled
                - DevicePluginPresent
                - DevicePluginRemoved
                type: string
              eviction:
                default: Enforce
                description: What to do about bursting containers when another cannot get its request.
                enum:
                - Enforce
                - Report
                type: string
              health:
                default: Report
                description: What to do about a GPU that is sick or has failed. Cordon also keeps new pods off it.
                enum:
                - Report
                - Cordon
                type: string
              mps:
                default: Enabled
                description: Whether the node takes sm-sharing containers. Outdated means that its MPS pod is to be replaced once none is left.
                enum:
                - Enabled
                - Outdated
                - Disabled
                type: string
              reclaim:
                default: Evict
                description: What happens to the burst of a container whose annotations do not say.
                enum:
                - Evict
                - Spill
                type: string
              retroactiveEnforcement:
                default: Enforce
                description: What to do about a fractional container that started without its limit.
                enum:
                - Enforce
                - Report
                type: string
              spill:
                default: Enabled
                description: Whether memory may move to the host. While it is Disabled, spilled memory returns as room allows.
                enum:
                - Enabled
                - Disabled
                type: string
              watchdog:
                default: Enforce
                description: What to do about a container that NVML shows above its limit.
                enum:
                - Enforce
                - Report
                type: string
            type: object
          status:
            description: What the node's agent reports.
            nullable: true
            properties:
              backend:
                description: What holds containers to their memory limits. Absent when nothing can.
                enum:
                - Driver
                - Guard
                - null
                nullable: true
                type: string
              booked:
                description: The requests on all GPUs together.
                pattern: ^(0|[1-9][0-9]*[MG]i)$
                type: string
              conditions:
                default: []
                description: |-
                  `Ready`: a new container can be held to its limit. `MpsReady`: it can be an sm-sharing one.
                  `GpusHealthy`, `RequestsFit` and `MemoryAccounted` are warnings. `DraReady`: the stock scheduler sees the GPUs.
                  `SpillReady`, once a container has asked to spill: a round trip of memory has passed.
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
              driverVersion:
                description: The version of the NVIDIA driver.
                nullable: true
                type: string
              gpus:
                default: []
                description: The node's GPUs, in NVML's order.
                items:
                  properties:
                    allocatable:
                      description: 'What programs can allocate: the size less the driver''s own reserve.'
                      pattern: ^(0|[1-9][0-9]*[MG]i)$
                      type: string
                    booked:
                      description: The sum of the requests granted on this GPU.
                      pattern: ^(0|[1-9][0-9]*[MG]i)$
                      type: string
                    cordon:
                      description: Why no new pod may be placed on this GPU. The pods that are on it stay, and may restart.
                      nullable: true
                      type: string
                    index:
                      description: The index that nvidia-smi shows on the node.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    memory:
                      description: The size of the card.
                      pattern: ^(0|[1-9][0-9]*[MG]i)$
                      type: string
                    model:
                      description: The product name.
                      type: string
                    mpsServerMemory:
                      description: What the MPS server takes of this GPU while it runs. Absent until the agent has seen it run.
                      nullable: true
                      pattern: ^(0|[1-9][0-9]*[MG]i)$
                      type: string
                    offer:
                      description: Present while the GPU is offered to the stock scheduler.
                      nullable: true
                      properties:
                        booked:
                          description: The memory that they have booked.
                          pattern: ^(0|[1-9][0-9]*[MG]i)$
                          type: string
                        claims:
                          description: The number of claims on it that the kubelet has prepared.
                          format: uint32
                          minimum: 0.0
                          type: integer
                        computePercent:
                          description: The compute that they have booked.
                          format: uint32
                          minimum: 0.0
                          type: integer
                        mode:
                          description: Their mode. Absent while it has none.
                          enum:
                          - time-slicing
                          - sm-sharing
                          - null
                          nullable: true
                          type: string
                        supportsSmSharing:
                          description: Whether the node can run sm-sharing containers.
                          type: boolean
                      required:
                      - booked
                      - claims
                      - computePercent
                      - supportsSmSharing
                      type: object
                    problem:
                      description: Why this GPU takes no new containers. Absent while it is healthy.
                      nullable: true
                      type: string
                    sickness:
                      description: Present while the driver says that the card needs attention, although it may still work.
                      nullable: true
                      properties:
                        id:
                          description: Tells this occurrence from a later one.
                          type: string
                        message:
                          description: What the driver said, and what to do.
                          type: string
                      required:
                      - id
                      - message
                      type: object
                    uuid:
                      description: Its UUID.
                      type: string
                  required:
                  - allocatable
                  - booked
                  - index
                  - memory
                  - model
                  - uuid
                  type: object
                type: array
              grants:
                default: []
                description: One entry for each fractional container on the node.
                items:
                  description: What one container was given.
                  properties:
                    askedShare:
                      description: The share that the container asks for, or is due by its memory request.
                      nullable: true
                      pattern: ^(100|[1-9][0-9]?(\.[0-9]{1,2})?|0\.([1-9][0-9]?|0[1-9]))%$
                      type: string
                    claim:
                      description: The resource claim that booked its GPUs, under the stock scheduler.
                      nullable: true
                      type: string
                    computeClass:
                      description: The compute class. Absent means normal.
                      enum:
                      - normal
                      - latency
                      - null
                      nullable: true
                      type: string
                    computeLimit:
                      description: The most of a GPU's compute that the container gets.
                      nullable: true
                      pattern: ^(100|[1-9][0-9]?(\.[0-9]{1,2})?|0\.([1-9][0-9]?|0[1-9]))%$
                      type: string
                    computeProblem:
                      description: Why a container does not have the compute that it asked for.
                      nullable: true
                      properties:
                        message:
                          description: What happened, and what to do.
                          type: string
                        reason:
                          description: The kind of problem.
                          enum:
                          - ShareReduced
                          - NotExclusive
                          - OutsideMps
                          - ComputeLimitNotHeld
                          type: string
                      required:
                      - message
                      - reason
                      type: object
                    container:
                      description: The container's name.
                      type: string
                    gpuProblem:
                      description: Set if one of the container's GPUs is lost, returns errors or hangs.
                      nullable: true
                      type: string
                    gpus:
                      description: The GPUs that the scheduler assigned. If there are none, the limit holds on each GPU that the container can see.
                      items:
                        description: A GPU's UUID, as NVML spells it.
                        type: string
                      type: array
                    limit:
                      description: The memory at which allocations fail, on each GPU.
                      pattern: ^(0|[1-9][0-9]*[MG]i)$
                      type: string
                    mode:
                      description: How the containers on one GPU share its compute.
                      enum:
                      - time-slicing
                      - sm-sharing
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    note:
                      description: Why the grant differs from the annotations, or what a resize has yet to do.
                      nullable: true
                      type: string
                    pod:
                      description: The pod's name.
                      type: string
                    podUid:
                      description: The pod's UID.
                      type: string
                    reclaim:
                      description: What happens to the container's burst when the room is needed.
                      enum:
                      - Evict
                      - Spill
                      - null
                      nullable: true
                      type: string
                    request:
                      description: The memory booked on each GPU.
                      pattern: ^(0|[1-9][0-9]*[MG]i)$
                      type: string
                    share:
                      description: The compute share in force for new processes, after rounding.
                      nullable: true
                      pattern: ^(100|[1-9][0-9]?(\.[0-9]{1,2})?|0\.([1-9][0-9]?|0[1-9]))%$
                      type: string
                    sms:
                      description: The SMs that new processes are confined to, on the GPU where they get fewest.
                      format: uint16
                      maximum: 65535.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    unenforced:
                      description: Set if the container runs without its limit, and says why it is left running.
                      nullable: true
                      type: string
                  required:
                  - container
                  - gpus
                  - limit
                  - mode
                  - namespace
                  - pod
                  - podUid
                  - request
                  type: object
                type: array
              memory:
                description: The memory of all GPUs together.
                pattern: ^(0|[1-9][0-9]*[MG]i)$
                type: string
              refusedContainers:
                description: The containers that the agent refused at their last attempt to start.
                items:
                  description: Why one container may not start.
                  properties:
                    container:
                      description: The container's name.
                      type: string
                    message:
                      description: The cause, and what to do about it.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    pod:
                      description: The pod's name.
                      type: string
                    podUid:
                      description: The pod's UID.
                      type: string
                  required:
                  - container
                  - message
                  - namespace
                  - pod
                  - podUid
                  type: object
                type: array
              unbookedContainers:
                description: The containers that hold memory on a GPU on which they have no booking.
                items:
                  description: A container that holds memory on a GPU on which it has no booking.
                  properties:
                    container:
                      description: The container's name.
                      type: string
                    gpu:
                      description: The GPU on which it holds memory.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    pod:
                      description: The pod's name.
                      type: string
                  required:
                  - container
                  - gpu
                  - namespace
                  - pod
                  type: object
                type: array
              wholeGpus:
                description: The number of GPUs that pods hold whole, through `nvidia.com/gpu`.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
            required:
            - booked
            - memory
            type: object
        required:
        - spec
        title: GpuNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
