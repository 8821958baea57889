# kubectl apply -k deploy/examples/prefill-decode
resources: [pods.yaml]
configMapGenerator:
  - name: transformer
    files: [transformer.py]
