// The type that tells device code which instantiation it is in.
#pragma once

#include "device/word.cuh"
#include "shared/kernel_table.h"

namespace car {

template <class T>
constexpr int kValuesPerWord = kWordBytes / sizeof(T);

template <class T>
using Values = Array<float, kValuesPerWord<T>>;

// What is fixed when a kernel is compiled. Everything else is a uniform run-time branch.
template <class Element, int kVectors, unsigned kCompiledFeatures, Rows kRows, int kFixedWorld = 0>
struct Config {
  using T = Element;
  static constexpr int N = kValuesPerWord<T>;
  static constexpr int K = kVectors;
  static constexpr unsigned kFeatures = kCompiledFeatures;
  static constexpr bool kIsFull = kFeatures == kFull;
  static constexpr bool kNarrow = kRows == Rows::kNarrow;
  static constexpr bool kOneRow = kRows == Rows::kOne || kNarrow;
  static constexpr bool kGeneral = kRows == Rows::kGeneral;
  static constexpr bool kLeaves = kRows == Rows::kLeaves;
  static constexpr bool kRagged = kGeneral || kLeaves;  // a row may start or end inside a word
  // A long message passes through the cache once, and must not push out the rows that are in
  // flight. An exchange takes four vectors a thread only for a long one.
  static constexpr bool kStreams = kRows == Rows::kMany || (K == 4 && kFixedWorld != 0);
  // Serving batches take a kernel for many rows too. Between two ranks they fit the cache, if what
  // is sent does not push the rest out.
  static constexpr bool kMayFitCache =
      kRows == Rows::kMany && kFixedWorld != 0 && !(kFeatures & (kExpertSum | kExpertGather));
  // Whether the residual is streamed, and x when it is read again. With a float32 residual, serving
  // batches are faster if neither is.
  static constexpr bool kLoadsInputsOnce = kStreams && (kIsFull || !(kFeatures & kFloatResidual));
  static constexpr bool kStoresResidualOnce = kLoadsInputsOnce && !kMayFitCache;
  static constexpr int kWorld = kFixedWorld;  // 0 is any
  static constexpr bool kPaired = false;

  using Words = Array<Word, K>;
  using Floats = Array<Values<T>, K>;
};

// The same, for a link that may be either channel's.
template <class C>
struct Paired : C {
  static constexpr bool kPaired = true;
};

// Whether the kernel has any of these features.
template <class C, unsigned kAnyOf>
constexpr bool kHas = (C::kFeatures & kAnyOf) != 0;

}  // namespace car
