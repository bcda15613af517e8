"""FlashInfer's kernels and ours, in one program."""
