#include "binding/product.h"

#include <algorithm>

#include "binding/windows.h"

namespace car::binding {

runtime::Product product_of(Attributes attributes, std::span<Buffer> buffers,
                            const runtime::Device& device) {
  AttributeReader read(std::move(attributes));
  auto size = [&](const char* name) -> int {
    return read.integer({.name = name, .least = 1, .most = INT32_MAX});
  };
  runtime::Product p{.rows = size("rows"), .columns = size("columns"), .depth = size("depth")};
  p.left_transposed = read.integer({.name = "left_transposed", .most = 1});
  p.right_transposed = read.integer({.name = "right_transposed", .most = 1});
  const int spare = read.integer({.name = "spare", .most = INT32_MAX});
  p.multiprocessors = spare ? std::max(1, device.multiprocessors - spare) : 0;
  Windows(read).narrow(buffers);
  read.require_all_read();
  require(buffers.size() == 4, "a product has two sides, a result and scratch");
  const Buffer &left = buffers[0], &right = buffers[1], &out = buffers[2], &scratch = buffers[3];
  require(left.count == int64_t(p.rows) * p.depth && right.count == int64_t(p.depth) * p.columns &&
              out.count == int64_t(p.rows) * p.columns,
          "a product's matrices do not have the sizes that it names");
  require(left.element <= Element::kFloat16 && right.element == left.element &&
              (out.element == left.element || out.element == Element::kFloat32) &&
              scratch.element == Element::kInt8,
          "a product takes one dtype of 16 bits, and gives that or float32");
  require((uintptr_t(left.data) | uintptr_t(right.data) | uintptr_t(out.data)) % kWordBytes == 0,
          "a product's matrix is not aligned");
  p.left = left.data;
  p.right = right.data;
  p.out = out.data;
  p.scratch = {scratch.data, size_t(scratch.count)};
  p.dtype = Dtype(left.element);
  p.out_dtype = Dtype(out.element);
  return p;
}

}  // namespace car::binding
