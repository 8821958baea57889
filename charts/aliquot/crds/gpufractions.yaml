# Generated from the aliquot-crds crate by `cargo xtask crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpufractions.aliquot.dev
spec:
  group: aliquot.dev
  names:
    categories:
    - aliquot
    kind: GpuFraction
    plural: gpufractions
    shortNames:
    - gpuf
    singular: gpufraction
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.containers[0].request
      name: Request
      type: string
    - jsonPath: .spec.containers[0].limit
      name: Limit
      type: string
    - jsonPath: .spec.containers[0].mode
      name: Mode
      type: string
    - jsonPath: .status.containers[0].share
      name: Share
      type: string
    - jsonPath: .status.node
      name: Node
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=='Granted')].reason
      name: Granted
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.containers[0].request
      name: Granted-Request
      priority: 1
      type: string
    - jsonPath: .status.containers[0].limit
      name: Granted-Limit
      priority: 1
      type: string
    - jsonPath: .status.containers[0].gpus[0]
      name: GPU
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: 'The GPU fraction of the pod with the same name: what was asked, what is in force, and why.'
        properties:
          spec:
            description: What the pod's annotations ask for. To change it, edit the annotations.
            properties:
              containers:
                default: []
                description: The containers with valid memory annotations, and those that are held to a claim of their own.
                items:
                  properties:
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
                    gpus:
                      default: []
                      description: The GPUs that the scheduler assigned. Under the stock scheduler, only the status has them.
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
                    name:
                      description: The container's name.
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
                      description: The compute share. In the status it is the one in force, after rounding.
                      nullable: true
                      pattern: ^(100|[1-9][0-9]?(\.[0-9]{1,2})?|0\.([1-9][0-9]?|0[1-9]))%$
                      type: string
                    sms:
                      description: The SMs that the container is confined to.
                      format: uint16
                      maximum: 65535.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                  required:
                  - limit
                  - mode
                  - name
                  - request
                  type: object
                type: array
            type: object
          status:
            description: What is in force, and why.
            nullable: true
            properties:
              conditions:
                default: []
                description: |-
                  `Ready`: the containers are held to their limits. `Granted`: limits and shares are as asked.
                  `Fits`, while the pod waits for KAI: a GPU has room for it.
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
              containers:
                default: []
                description: What the node's agent has granted.
                items:
                  properties:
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
                    gpus:
                      default: []
                      description: The GPUs that the scheduler assigned. Under the stock scheduler, only the status has them.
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
                    name:
                      description: The container's name.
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
                      description: The compute share. In the status it is the one in force, after rounding.
                      nullable: true
                      pattern: ^(100|[1-9][0-9]?(\.[0-9]{1,2})?|0\.([1-9][0-9]?|0[1-9]))%$
                      type: string
                    sms:
                      description: The SMs that the container is confined to.
                      format: uint16
                      maximum: 65535.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                  required:
                  - limit
                  - mode
                  - name
                  - request
                  type: object
                type: array
              node:
                description: The node that the pod is bound to.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: GpuFraction
        type: object
    served: true
    storage: true
    subresources:
      status: {}
