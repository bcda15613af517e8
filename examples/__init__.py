"""A tensor-parallel Llama decoder on the fused all-reduce. See docs/example-model.md."""
