// Launches one of FlashInfer's kernels in a given shape.
#pragma once

#include "contender.h"

struct Grid {
  dim3 blocks;
  int threads;
  dim3 cluster;
  bool pdl;
  size_t shared_bytes = 0;
  bool clustered = true;  // false leaves the attribute out, which is not a cluster of one

  int cluster_blocks() const { return cluster.x * cluster.y; }
  int count() const { return blocks.x * blocks.y; }
  std::string name() const {
    return std::to_string(cluster_blocks()) + "x" + std::to_string(threads);
  }

  template <class Use>
  void with_config(cudaStream_t stream, Use use) const {
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = pdl;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {cluster.x, cluster.y, 1};
    use(cudaLaunchConfig_t{blocks, dim3(threads), shared_bytes, stream, attributes,
                           clustered ? 2u : 1u});
  }

  template <class Kernel, class... Arguments>
  void launch(cudaStream_t stream, Kernel kernel, Arguments... arguments) const {
    with_config(stream, [&](auto c) { check(cudaLaunchKernelEx(&c, kernel, arguments...)); });
  }

  // For each rank. The kernels have no deadline, so a larger grid could hang.
  template <class Kernel>
  int resident_blocks(Kernel kernel, int world) const {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    if (threads > attributes.maxThreadsPerBlock) return 0;
    int clusters = 0;
    Grid{cluster, threads, cluster, false, shared_bytes}.with_config(
        nullptr, [&](auto c) { check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &c)); });
    // Clusters of several launches do not pack perfectly.
    if (cluster_blocks() > 1) clusters = clusters * 7 / 8;
    return clusters / world * cluster_blocks();
  }
};
