"""Our own format: a safetensors file whose metadata holds a tree and checksums. See docs/format.md."""
