// What the C++ drivers share about our launches.
#pragma once

#include "host/launch.h"

// The library's own choice comes first.
inline std::vector<std::optional<car::Shape>> shapes_to_time(bool sweep) {
  std::vector<std::optional<car::Shape>> shapes = {std::nullopt};
  if (!sweep) return shapes;
  for (int vectors : {1, 2, 4}) {
    for (int cluster : {1, 2, 4, 8}) shapes.push_back(car::Shape{vectors, cluster});
    shapes.push_back(car::Shape{.vectors = vectors, .cluster = 1, .narrow = true});
    for (int cluster : {1, 2}) {
      shapes.push_back(car::Shape{.vectors = vectors, .cluster = cluster, .looping = true});
      if (vectors < 4)
        shapes.push_back(car::Shape{.vectors = vectors, .cluster = cluster, .resident = 1024});
    }
  }
  return shapes;
}

// Blocks, threads and vectors of a row; how rows are held; and the threads on a multiprocessor.
inline std::string shape_in_words(const car::Spec& s) {
  constexpr const char* kRows[] = {" one", " many", " general", " narrow", " leaves"};
  return std::to_string(s.cluster) + "x" + std::to_string(s.threads) + "x" +
         std::to_string(s.vectors) + kRows[int(s.rows)] + " " + std::to_string(s.resident);
}

inline void load_all(const std::vector<car::Launch>& launches) {
  const int architecture = car::runtime::describe().architecture;
  for (const car::Launch& launch : launches) {
    for (const car::Kernel& kernel : launch.kernels())
      car::kernels::start_compiling(kernel, architecture);
  }
  for (const car::Launch& launch : launches) launch.load("a benchmark's call");
}
