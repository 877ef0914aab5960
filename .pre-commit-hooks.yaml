- id: rewriter-scan
  name: rewriter scan
  description: Lists code that blocks torch.compile, torch.export, ONNX export or JAX
  entry: rewriter scan
  language: python
  types: [python]
  require_serial: true
