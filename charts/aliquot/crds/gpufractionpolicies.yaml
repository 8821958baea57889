# Generated from the aliquot-crds crate by `cargo xtask crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpufractionpolicies.aliquot.dev
spec:
  group: aliquot.dev
  names:
    categories:
    - aliquot
    kind: GpuFractionPolicy
    plural: gpufractionpolicies
    shortNames:
    - gpufp
    singular: gpufractionpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.used.request
      name: Requests
      type: string
    - jsonPath: .status.quota.request
      name: Request-Quota
      type: string
    - jsonPath: .status.used.limit
      name: Limits
      type: string
    - jsonPath: .status.quota.limit
      name: Limit-Quota
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=='Ready')].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Defaults, maximums and a quota for the GPU fractions of one namespace.
        properties:
          spec:
            description: The rules. Every field is optional, and all policies of a namespace apply.
            properties:
              allowed:
                description: The choices that a container may make.
                nullable: true
                properties:
                  computeClasses:
                    description: The compute classes. Without the list, all are allowed.
                    items:
                      enum:
                      - normal
                      - latency
                      type: string
                    nullable: true
                    type: array
                  modes:
                    description: The compute modes. Without the list, all are allowed.
                    items:
                      description: How the containers on one GPU share its compute.
                      enum:
                      - time-slicing
                      - sm-sharing
                      type: string
                    nullable: true
                    type: array
                type: object
              defaults:
                description: What a new fractional container gets if its pod does not say.
                nullable: true
                properties:
                  computeLimit:
                    description: The compute limit, such as 50% or 0.5.
                    x-kubernetes-preserve-unknown-fields: true
                  mode:
                    description: The compute mode.
                    enum:
                    - time-slicing
                    - sm-sharing
                    - null
                    nullable: true
                    type: string
                  reclaim:
                    description: 'What happens to a burst when the room is needed: evict or spill.'
                    nullable: true
                    type: string
                  share:
                    description: The compute share, such as 10% or 0.1.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              max:
                description: The most that one container may ask for, on each of its GPUs.
                nullable: true
                properties:
                  computeLimit:
                    description: The largest compute limit, such as 50% or 0.5. A container with none gets this one.
                    x-kubernetes-preserve-unknown-fields: true
                  limit:
                    description: The largest limit, such as 40Gi.
                    nullable: true
                    x-kubernetes-int-or-string: true
                  request:
                    description: The largest request, such as 16Gi.
                    nullable: true
                    x-kubernetes-int-or-string: true
                  share:
                    description: The largest compute share, such as 50% or 0.5.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              quota:
                description: The most that the namespace's pods and claims may ask for together, over all their GPUs.
                nullable: true
                properties:
                  limit:
                    description: The sum of the limits, such as 160Gi.
                    nullable: true
                    x-kubernetes-int-or-string: true
                  request:
                    description: The sum of the requests, such as 64Gi.
                    nullable: true
                    x-kubernetes-int-or-string: true
                type: object
            type: object
          status:
            description: Whether the policy is in force, and how much of its quota is used.
            nullable: true
            properties:
              conditions:
                default: []
                description: '`Ready`: the policy is valid, and admission applies it.'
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
              largestGpu:
                description: The size of the cluster's largest GPU. A portion is charged as that part of it.
                nullable: true
                pattern: ^(0|[1-9][0-9]*[MG]i)$
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              quota:
                description: The quota in force.
                nullable: true
                properties:
                  limit:
                    description: The bound on limits, if there is one.
                    nullable: true
                    pattern: ^(0|[1-9][0-9]*[MG]i)$
                    type: string
                  request:
                    description: The bound on requests, if there is one.
                    nullable: true
                    pattern: ^(0|[1-9][0-9]*[MG]i)$
                    type: string
                type: object
              reservations:
                description: The pods and claims that were admitted, and that the operator has yet to see stored.
                items:
                  properties:
                    charge:
                      description: All that the object is charged once it is stored.
                      properties:
                        limit:
                          description: The sum of the limits.
                          pattern: ^(0|[1-9][0-9]*[MG]i)$
                          type: string
                        request:
                          description: The sum of the requests.
                          pattern: ^(0|[1-9][0-9]*[MG]i)$
                          type: string
                      required:
                      - limit
                      - request
                      type: object
                    kind:
                      description: The kind of the object.
                      enum:
                      - Pod
                      - ResourceClaim
                      type: string
                    name:
                      description: The object's name.
                      type: string
                    replaces:
                      description: For an edit, the resource version that it replaces.
                      nullable: true
                      type: string
                    time:
                      description: When it was admitted.
                      format: date-time
                      type: string
                    uid:
                      description: The object's UID.
                      type: string
                  required:
                  - charge
                  - kind
                  - name
                  - time
                  - uid
                  type: object
                type: array
              used:
                description: What the namespace is charged, reservations included. Only a policy with a quota has it.
                nullable: true
                properties:
                  limit:
                    description: The sum of the limits.
                    pattern: ^(0|[1-9][0-9]*[MG]i)$
                    type: string
                  request:
                    description: The sum of the requests.
                    pattern: ^(0|[1-9][0-9]*[MG]i)$
                    type: string
                required:
                - limit
                - request
                type: object
            type: object
        required:
        - spec
        title: GpuFractionPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
