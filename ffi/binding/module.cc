// The Python module: handlers to register, and the state that `connect` sets up.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "binding/handlers.h"
#include "binding/preview.h"
#include "binding/python.h"
#include "host/registry.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace car {
namespace {

nb::dict capsules(std::initializer_list<std::pair<const char*, void*>> pointers) {
  nb::dict named;
  for (auto [name, pointer] : pointers) {
    if (pointer) named[name] = nb::capsule(pointer);
  }
  return named;
}

nb::dict stages(const Handlers& h) {
  return capsules(
      {{"instantiate", h.instantiate}, {"initialize", h.initialize}, {"execute", h.execute}});
}

Group* make_group(uintptr_t base, uint32_t world, uint32_t size, int multiprocessors, bool clusters,
                  bool dependent_launch, int blocks_each, bool stacked) {
  return new Group(base, world, size, {multiprocessors, clusters, dependent_launch, blocks_each},
                   stacked);
}

// Each member is (device ordinal, rank, partition id).
void open(Group& group, const std::string& key,
          const std::vector<std::tuple<int, int, uint32_t>>& members) {
  RankSet local_ranks;
  for (auto [ordinal, rank, partition] : members) {
    registry::add(key, ordinal, {&group, rank, partition});
    local_ranks.set(rank);
  }
  group.open(local_ranks);
}

// Each buffer is (its place in binding::Element, its elements).
std::vector<std::string> sources_of(binding::Attributes attributes,
                                    const std::vector<std::pair<int, int64_t>>& types,
                                    size_t operands, int architecture, int multiprocessors,
                                    uint32_t workspace_bytes, bool aside) {
  std::vector<binding::Buffer> buffers;
  for (auto [element, count] : types) {
    buffers.push_back({binding::kNowhere, binding::Element(element), count});
  }
  const runtime::Device device{architecture, multiprocessors, architecture >= 90};
  return binding::sources_of(std::move(attributes), buffers, operands, aside, device,
                             workspace_bytes);
}

std::vector<std::string> proof_sources(int world, bool stacked, const std::string& exchange,
                                       int architecture, int multiprocessors,
                                       uint32_t workspace_bytes) {
  Call call = proof_call(world, stacked, exchange, binding::kNowhere, workspace_bytes);
  const Limits limits{std::max(1, multiprocessors / call.ranks), architecture >= 90, false};
  return {Launch(call, limits).kernels().front().source()};
}

std::atomic<bool> exit_must_fail = false;

// Python has ended by now, so none of its exit handlers is skipped.
void replace_success(int status, void*) {
  if (!exit_must_fail || status != EXIT_SUCCESS) return;
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace
}  // namespace car

NB_MODULE(_ffi, m) {
  using namespace car;
  const nb::call_guard<nb::gil_scoped_release> may_block;
  nb::set_leak_warnings(false);  // groups live as long as the process

  on_exit(replace_success, nullptr);
  m.def("fail_at_exit", [] { exit_must_fail = true; });

  m.attr("JAXLIB") = CAR_JAXLIB;
  m.def("headers", kernel_headers);
  m.def("use_compiler", binding::use_compiler);
  m.def("use_program_check", binding::use_program_check);
  m.def("sources_of", sources_of, "attributes"_a, "buffers"_a, "operands"_a, "architecture"_a,
        "multiprocessors"_a, "workspace_bytes"_a, "aside"_a = false);
  m.def("proof_sources", proof_sources);
  m.def("handlers", [] { return stages(handlers()); });
  m.def("start_handlers", [] { return stages(start_handlers()); });
  m.def("finish_handlers", [] { return stages(finish_handlers()); });
  m.def("product_handlers", [] { return stages(product_handlers()); });
  m.def("site_type", [] {
    const Handlers h = handlers();
    return capsules({{"type_id", h.site_type_id}, {"type_info", h.site_type_info}});
  });
  m.def("barrier_handlers", [] { return stages(barrier_handlers()); });
  m.def("barrier_type", [] {
    const Handlers h = barrier_handlers();
    return capsules({{"type_id", h.site_type_id}, {"type_info", h.site_type_info}});
  });
  // From now on, programs compile their kernels for this device. Its context must be current.
  m.def("add_device", [](int ordinal) { registry::device(ordinal); }, may_block);
  m.def("has_matmuls", [](int ordinal) { return registry::device(ordinal).matmuls; }, may_block);
  m.def("synchronize", runtime::synchronize, may_block);
  m.def("refuse", registry::refuse);
  m.def("allow_dependent_launch", [](bool on) { registry::dependent_launch_allowed() = on; });
  m.def("make_group", make_group, "base"_a, "world"_a, "size"_a, "multiprocessors"_a, "clusters"_a,
        "dependent_launch"_a, "blocks_each"_a, "stacked"_a, nb::rv_policy::reference);

  nb::class_<Group>(m, "Group")
      .def("reset", &Group::reset, may_block)
      .def("set_timeout", &Group::set_timeout, may_block)
      .def("set_multicast", &Group::set_multicast)
      .def("load_proofs", &Group::load_proofs, may_block)
      .def("start_proof", &Group::start_proof, may_block)
      .def("finish_proof", &Group::finish_proof, may_block)
      .def("epoch", &Group::epoch, may_block)
      .def("calls_aside", &Group::calls_aside, may_block)
      .def("failure", &Group::failure, may_block)
      .def("open", car::open)
      .def("prefer", [](const Group& group) { registry::prefer(&group); })
      .def("close", &Group::close, may_block)
      .def("abort", &Group::abort)
      .def("abort_after", &Group::abort_after)
      .def("resume", &Group::resume)
      .def("enter_run", &Group::enter_run)
      .def_prop_ro("handled_calls", [](const Group& group) { return group.handled_calls.load(); })
      .def_prop_ro("recorded_calls", [](const Group& group) { return group.recorded_calls.load(); })
      .def_prop_ro("overlapped_calls",
                   [](const Group& group) { return group.overlapped_calls.load(); })
      .def_prop_ro("reported", &Group::reported);
}
