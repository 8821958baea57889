# The two phases under time-slicing, with decode in the latency class. The node needs compute guarantees.
# kubectl apply -k deploy/examples/prefill-decode-latency
resources: [../prefill-decode]
commonAnnotations:
  nvidia.com/container.main.gpu-compute.mode: time-slicing
patches:
  - patch: |
      apiVersion: v1
      kind: Pod
      metadata:
        name: decode
        annotations:
          compute-class.aliquot.dev/main: latency
