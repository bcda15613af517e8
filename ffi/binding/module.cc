// The Python module: handlers to register, and the state that `connect` sets up.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "binding/handlers.h"
#include "host/registry.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace car {
namespace {

nb::dict capsules(std::initializer_list<std::pair<const char*, void*>> pointers) {
  nb::dict named;
  for (auto [name, pointer] : pointers) named[name] = nb::capsule(pointer);
  return named;
}

Group* make_group(uintptr_t base, uint32_t world, uint32_t size, int multiprocessors, bool clusters,
                  bool dependent_launch, int blocks_each, bool stacked) {
  return new Group(base, world, size, {multiprocessors, clusters, dependent_launch, blocks_each},
                   stacked);
}

// Each member is (device ordinal, rank, partition id).
void open(Group& group, const std::string& key,
          const std::vector<std::tuple<int, int, uint32_t>>& members) {
  uint32_t local_ranks = 0;
  for (auto [ordinal, rank, partition] : members) {
    registry::add(key, ordinal, {&group, rank, partition});
    local_ranks |= 1 << rank;
  }
  group.open(local_ranks);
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

  m.attr("CUDA_VERSION") = runtime::cuda_version();
  m.def("handlers", [] {
    const Handlers h = handlers();
    return capsules(
        {{"instantiate", h.instantiate}, {"initialize", h.initialize}, {"execute", h.execute}});
  });
  m.def("site_type", [] {
    const Handlers h = handlers();
    return capsules({{"type_id", h.site_type_id}, {"type_info", h.site_type_info}});
  });
  m.def("meeting_handlers", [] {
    const Handlers h = meeting_handlers();
    return capsules({{"instantiate", h.instantiate}, {"execute", h.execute}});
  });
  m.def("meeting_type", [] {
    const Handlers h = meeting_handlers();
    return capsules({{"type_id", h.site_type_id}, {"type_info", h.site_type_info}});
  });
  // Returns whether the loaded kernels have clusters and dependent launch.
  m.def("load_kernels", [](int ordinal) { return registry::device(ordinal).hopper; }, may_block);
  m.def("has_products", [](int ordinal) { return registry::device(ordinal).products; }, may_block);
  m.def("synchronize", runtime::synchronize, may_block);
  m.def("refuse", registry::refuse);
  m.def("allow_dependent_launch", [](bool on) { registry::dependent_launch_allowed() = on; });
  m.def("make_group", make_group, "base"_a, "world"_a, "size"_a, "multiprocessors"_a, "clusters"_a,
        "dependent_launch"_a, "blocks_each"_a, "stacked"_a, nb::rv_policy::reference);

  nb::class_<Group>(m, "Group")
      .def("reset", &Group::reset, may_block)
      .def("set_timeout", &Group::set_timeout, may_block)
      .def("set_multicast", &Group::set_multicast)
      .def("start_proof", &Group::start_proof, may_block)
      .def("finish_proof", &Group::finish_proof, may_block)
      .def("epoch", &Group::epoch, may_block)
      .def("pairs", &Group::pairs, may_block)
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
      .def_prop_ro("reported", &Group::reported);
}
