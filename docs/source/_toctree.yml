- title: Overview
  sections:
    - local: index
      title: optimum-tpu
- title: Tutorials
  sections:
    - local: tutorials/create-a-tpu-vm
      title: Create a TPU VM
    - local: tutorials/first-generation
      title: Your first generation
    - local: tutorials/first-server
      title: Your first server
- title: How-to guides
  sections:
    - local: howto/colab-and-kaggle
      title: Run on Colab and Kaggle
    - local: howto/choose-a-slice
      title: Choose a slice
    - local: howto/several-hosts
      title: Run on several hosts
    - local: howto/gke-and-vertex
      title: Deploy on GKE and Vertex AI
    - local: howto/torch-xla
      title: Run on torch_xla
    - local: howto/agents
      title: Point an agent at the server
    - local: howto/batch-jobs
      title: Run a batch job
    - local: howto/speculation
      title: Speed up replies with speculation
    - local: howto/adapters
      title: Serve LoRA adapters
    - local: howto/training
      title: Sample from a model that you train
    - local: howto/embeddings
      title: Embed texts
    - local: howto/evaluation
      title: Evaluate a model
    - local: howto/migrate-from-0-2
      title: Migrate from optimum-tpu 0.2
    - local: howto/migrate-from-tgi
      title: Migrate from TGI
    - local: howto/troubleshooting
      title: Troubleshooting
- title: Concepts
  sections:
    - local: concepts/one-request
      title: One request through the code
    - local: concepts/shapes-and-cache
      title: Static shapes and the cache
    - local: concepts/kernels
      title: Kernels and their check
    - local: concepts/sharding
      title: Sharding
    - local: concepts/capture
      title: Capture, and what it refuses
- title: Reference
  sections:
    - local: reference/python-api
      title: Python API
    - local: reference/generate-arguments
      title: Arguments of generate()
    - local: reference/command-line
      title: Command line
    - local: reference/batch-data
      title: Rows, inputs and outputs of a batch job
    - local: reference/http-api
      title: HTTP API
    - local: reference/agent-apis
      title: Responses and Messages
    - local: reference/chat-formats
      title: Chat formats
    - local: reference/compile-cache
      title: Compile cache
    - local: reference/architectures
      title: Architectures
    - local: reference/checkpoints
      title: Checkpoints
    - local: reference/quantization
      title: Quantization
    - local: reference/performance
      title: Performance
    - local: reference/limits
      title: Limits
    - local: reference/verification
      title: What was verified where
- title: Development
  sections:
    - local: contributing
      title: Contributing
    - local: add-a-layer
      title: Add a kind of layer
