"""Our kernels against FlashInfer's, launched by one driver with a stream for each rank."""
