// The one kernel: source -> exchange -> epilogue, a row at a time. exchange/local.cuh describes the
// exchange's hooks, and instances/ lists the combinations that are compiled.
#pragma once

#include "device/epilogue.cuh"
#include "kernel_table.h"

namespace car {

// kResident threads of the kernel fit on one multiprocessor, which caps each one's registers.
template <template <class> class Exchange, class C, int kThreads, int kResident>
CAR_KERNEL(kThreads, kResident / kThreads)
void fused_kernel(const CAR_CONSTANT Params p) {
  Team<C> team(p);
  Exchange<C> exchange(p, team);
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  auto visit = [&](int slot) {
    const bool finishes = exchange.finishes(slot);
    Epilogue<C> epilogue(p, team, exchange.row(slot), exchange.residual_row(slot));
    if (finishes) epilogue.prefetch();
    exchange.before(slot);
    if (finishes) epilogue.run([&](const Part<C>& part) { return exchange.sum(slot, part); });
    if (exchange.pads(slot)) epilogue.zero_residual();
    exchange.after(slot);
  };
  exchange.begin();
  if constexpr (C::kOneRow) {
    visit(team.index());
  } else {
    const int end = p.rows + exchange.trail();
    CAR_NO_UNROLL
    for (int slot = team.index() - exchange.lead(); slot < end; slot += team.count()) visit(slot);
  }
  if (p.swizzled && p.first_row == 0) zero_scale_padding(p);
  exchange.end();
}

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, float>    ? Dtype::kFloat32
                           : std::is_same_v<T, __half> ? Dtype::kFloat16
                                                       : Dtype::kBfloat16;

template <template <class> class Exchange, class C, int kThreads, int kResident>
Kernel instance() {
  return {
      .function = fused_kernel<Exchange, C, kThreads, kResident>,
      .key = {Exchange<C>::kKind, kDtypeOf<typename C::T>, C::K, C::kLean, C::kGeneral, C::kOneRow,
              C::kWorld},
      .max_threads = kThreads,
      .resident_threads = kResident,
  };
}

// Both 16-bit dtypes, for calls with the usual options.
template <template <class> class Exchange, int K, int kThreads, int kResident, bool kOneRow,
          int kWorld = 0>
void add_lean(KernelTable& table) {
  auto add = [&]<class T>(T) {
    using C = Config<T, K, true, false, kOneRow, kWorld>;
    table.push_back(instance<Exchange, C, kThreads, kResident>());
  };
  add(__nv_bfloat16{});
  add(__half{});
}

// Every dtype and option, with the row in registers or, with kGeneral, of any width.
template <template <class> class Exchange, bool kGeneral, int K, int kFloatK = K>
void add_full(KernelTable& table) {
  constexpr int kThreads = K == 1 ? 512 : 1024 / K, kFloatThreads = kFloatK == 4 ? 256 : kThreads;
  table.push_back(instance<Exchange, Config<__nv_bfloat16, K, false, kGeneral>, kThreads, 512>());
  table.push_back(instance<Exchange, Config<__half, K, false, kGeneral>, kThreads, 512>());
  table.push_back(
      instance<Exchange, Config<float, kFloatK, false, kGeneral>, kFloatThreads, 512>());
}

// What every exchange has.
template <template <class> class Exchange, int kFloatK = 2>
void add_any_call(KernelTable& table) {
  add_full<Exchange, false, 2, kFloatK>(table);
  add_full<Exchange, true, 2, kFloatK>(table);
}

}  // namespace car
