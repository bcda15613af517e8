// From the name of an option to a call that uses it.
#pragma once

#include <string>
#include <vector>

#include "../race.h"
#include "host/call.h"

// Device memory with room for every rank's copy of any case's tensor, even in float32.
struct Arrays {
  char* random[3];  // by car::Dtype
  char* scalars;    // a quantiser's scale, then eps
  char* results[4];
};

struct Result {
  char* data;
  size_t bytes;  // over all ranks
};

struct Variant {
  car::Call call;  // of every rank in one launch, without its peers' addresses
  std::vector<Result> results;
};

// `names` are joined by '+'. Throws std::invalid_argument if one is unknown.
Variant variant_of(const Request& c, const std::string& names, const Arrays& arrays);
