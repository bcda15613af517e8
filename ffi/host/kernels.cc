#include "host/kernels.h"

#include <atomic>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <stdexcept>
#include <tuple>

namespace car {
namespace {

// A kernel on a context, or for an architecture.
struct Key {
  uintptr_t where;
  Kernel kernel;

  bool operator<(const Key& other) const {
    if (where != other.where) return where < other.where;
    const Kernel &a = kernel, &b = other.kernel;
#define CAR_COMPARE(Type, name) \
  if (a.spec.name != b.spec.name) return a.spec.name < b.spec.name;
    CAR_SPEC_FIELDS(CAR_COMPARE)
#undef CAR_COMPARE
    // Equal Specs both have a program, or neither has.
    if (a.program != b.program) {
      if (const int order = a.program->text().compare(b.program->text())) return order < 0;
    }
    return std::tie(a.skeleton, a.algorithm.type) < std::tie(b.skeleton, b.algorithm.type);
  }
};

// Nothing calls the compiler under `mutex`, since that may wait for Python's lock.
struct Table {
  std::shared_mutex mutex;
  std::set<Key> started;
  std::map<Key, runtime::Function> loaded;
  std::atomic<Compiler*> compiler;
};

Table& table = *new Table;  // XLA's threads may outlive static objects

Compiler& compiler() {
  if (Compiler* found = table.compiler) return *found;
  throw std::runtime_error("there is no compiler");
}

runtime::Function find(const Key& key) {
  std::shared_lock lock(table.mutex);
  const auto found = table.loaded.find(key);
  return found == table.loaded.end() ? nullptr : found->second;
}

}  // namespace

std::string Kernel::name() const {
  constexpr const char* kDtypes[] = {"_bfloat16", "_float16", "_float32"};
  std::string text = "jax_custom_ar_" + std::string(skeleton);
  if (!algorithm.type.empty()) text += "_" + std::string(algorithm.type);
  if (program) text += "_program";
  return text + kDtypes[int(spec.dtype)];
}

std::string Kernel::source() const {
  std::string text = "#include \"shared/spec.h\"\nnamespace car {\nconstexpr Spec kSpec{\n";
#define CAR_WRITE(Type, name)             \
  if (int64_t value = int64_t(spec.name)) \
    text += "    ." #name " = " #Type "(" + std::to_string(value) + "),\n";
  CAR_SPEC_FIELDS(CAR_WRITE)
#undef CAR_WRITE
  text += "};\n}\n";
  std::string body(skeleton);
  text += "#include \"device/kernels/" + body + ".cuh\"\n";
  if (!algorithm.type.empty()) {
    text += "#include \"device/exchange/" + std::string(algorithm.file) + ".cuh\"\n";
    body += "<" + std::string(algorithm.type) + (program ? ", RowEpilogue>" : ">");
  } else if (program) {
    body += "<RowEpilogue>";
  }
  if (program) text += program->source(spec);
  const std::string parameters = spec.box_rows                ? "MatmulParams"
                                 : spec.rows == Rows::kLeaves ? "LeafParams"
                                 : program                    ? "ProgramParams"
                                                              : "Params";
  return text + "namespace car {\nCAR_KERNEL(" + name() + ", " + parameters + ") { " + body +
         "(p); }\n}\n";
}

namespace kernels {

void set_compiler(Compiler* compiler) { table.compiler = compiler; }

void start_compiling(const Kernel& kernel, int architecture) {
  std::unique_lock lock(table.mutex);
  if (!table.started.insert({uintptr_t(architecture), kernel}).second) return;
  lock.unlock();
  compiler().start(kernel.source(), architecture);
}

void load(const Kernel& kernel, const std::string& call) try {
  const Key key{runtime::context(), kernel};
  if (find(key)) return;
  const std::string image = compiler().finish(kernel.source(), runtime::describe().architecture);
  const runtime::Function function = runtime::load(image, kernel.name(), kernel.spec);
  std::unique_lock lock(table.mutex);
  table.loaded.emplace(key, function);
} catch (const std::runtime_error& error) {
  throw std::runtime_error("there is no kernel for " + call + ": " + error.what());
}

runtime::Function function(const Kernel& kernel) {
  if (runtime::Function found = find({runtime::context(), kernel})) return found;
  throw std::logic_error(kernel.name() + " was not loaded before its launch");
}

}  // namespace kernels
}  // namespace car
