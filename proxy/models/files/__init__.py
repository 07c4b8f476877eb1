"""Turn the name of a model into a GGUF file on disk: find it, download it or convert it."""
