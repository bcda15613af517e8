// The only file that includes XLA's headers.
#include "binding/handlers.h"

#include <array>
#include <memory>
#include <stdexcept>

#include "binding/custom_call.h"
#include "binding/product.h"
#include "binding/python.h"
#include "host/call_site.h"
#include "xla/ffi/api/ffi.h"

namespace car {
namespace {

namespace ffi = xla::ffi;

using binding::Buffer;
using binding::CustomCall;

struct BarrierState {
  explicit BarrierState(Plan plan) : site(std::move(plan), "a barrier") {}

  CallSite site;
  static ffi::TypeId id;
};

ffi::TypeId BarrierState::id = {};

template <class Action>
ffi::Error guarded(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_custom_ar: ") + error.what());
  } catch (const std::exception& error) {
    return {ffi::ErrorCode::kFailedPrecondition, std::string("jax_custom_ar: ") + error.what()};
  }
}

binding::Attributes attributes_of(const ffi::Dictionary& dictionary) {
  binding::Attributes attributes;
  for (std::string_view name : dictionary) {
    auto& value = attributes[std::string(name)];
    if (auto integer = dictionary.get<int64_t>(name); integer.has_value()) value = *integer;
    if (auto real = dictionary.get<float>(name); real.has_value()) value = *real;
    if (auto text = dictionary.get<std::string_view>(name); text.has_value()) {
      value = std::string(*text);
    }
  }
  return attributes;
}

Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  constexpr ffi::DataType kElements[] = {ffi::BF16, ffi::F16,      ffi::F32,       ffi::S32,
                                         ffi::U32,  ffi::F8E4M3FN, ffi::F8E8M0FNU, ffi::F4E2M1FN,
                                         ffi::S8,   ffi::PRED};
  const auto element = std::ranges::find(kElements, buffer.element_type()) - kElements;
  char* data = static_cast<char*>(buffer.untyped_data());
  return {data ? data : binding::kNowhere, binding::Element(element),
          int64_t(buffer.element_count())};
}

// A call's operands and then its results. With `tickets`, the last of each is left out.
class BufferList {
 public:
  BufferList(ffi::RemainingArgs operands, ffi::RemainingRets results, bool tickets)
      : operands_(operands.size() - tickets), count_(operands_ + results.size() - tickets) {
    binding::require(!tickets || (operands.size() && results.size()), "the call lacks a ticket");
    binding::require(count_ <= buffers_.size(), "the call has too many buffers");
    for (size_t i = 0; i < count_; ++i) {
      buffers_[i] = buffer_of(i < operands_ ? operands.get<ffi::AnyBuffer>(i).value()
                                            : *results.get<ffi::AnyBuffer>(i - operands_).value());
    }
  }

  std::span<Buffer> all() { return std::span(buffers_).first(count_); }
  size_t operands() const { return operands_; }

 private:
  std::array<Buffer, CustomCall::kMaxBuffers> buffers_;
  size_t operands_, count_;
};

template <bool kStarts>
Call bound(const CustomCall& call, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  binding::require(!kStarts || !call.plan().exchange->local,
                   "a start is an exchange between ranks");
  BufferList buffers(operands, results, kStarts);
  Call made = call.bind(buffers.all(), buffers.operands());
  made.aside = kStarts;
  return made;
}

SideStream::Pair pair_of(ffi::RunId run, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         const ffi::Dictionary& attributes) {
  BufferList buffers(operands, results, true);
  std::vector<const char*> addresses;
  for (const Buffer& buffer : buffers.all()) addresses.push_back(buffer.data);
  const auto label = attributes.get<std::string_view>("call");
  return {run.run_id, label.has_value() ? *label : "", std::move(addresses)};
}

// The CPU, on which the tests also run these handlers, has no stream.
void* stream_of(const ffi::Context& context, void* otherwise) {
  auto stream = context.get<ffi::PlatformStream<void*>>();
  return stream.has_value() ? *stream : otherwise;
}

// A run that fails here ends, and XLA frees the buffers of the exchanges that are under way.
template <class Action>
ffi::Error guarded_in_run(int ordinal, void* stream, Action action) {
  const ffi::Error error = guarded(action);
  if (error.failure()) guarded([&] { SideStream::of(ordinal).finish_all(stream); });
  return error;
}

// What XLA keeps for each custom call of a compiled program. Not every backend shows it the
// buffers.
struct SiteState {
  SiteState(CustomCall read, std::optional<Call> prototype)
      : call(std::move(read)), site(call.plan(), call.description(), std::move(prototype)) {}

  const CustomCall call;
  CallSite site;
  static ffi::TypeId id;
};

ffi::TypeId SiteState::id = {};

template <bool kStarts>
ffi::ErrorOr<std::unique_ptr<SiteState>> instantiate(ffi::RemainingArgs operands,
                                                     ffi::RemainingRets results,
                                                     ffi::Dictionary attributes) {
  std::unique_ptr<SiteState> state;
  const ffi::Error error = guarded([&] {
    const CustomCall call(attributes_of(attributes));
    state = std::make_unique<SiteState>(
        call,
        results.size() ? std::optional(bound<kStarts>(call, operands, results)) : std::nullopt);
    if (!state->call.plan().exchange->local) binding::check_program();
  });
  if (error.failure()) return ffi::Unexpected(error);
  return state;
}

template <bool kStarts>
ffi::Error initialize(SiteState* state, int32_t ordinal, ffi::RunId run,
                      ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
  return guarded([&] {
    state->site.enter_run(ordinal, run.run_id,
                          [&] { return bound<kStarts>(state->call, operands, results); });
    if (kStarts) SideStream::of(ordinal).expect_start(pair_of(run, operands, results, attributes));
  });
}

template <bool kStarts>
ffi::Error execute(SiteState* state, int32_t ordinal, ffi::RunId run, ffi::Context context,
                   ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  void* const stream = stream_of(context, state);
  return guarded_in_run(ordinal, stream, [&] {
    std::optional<SideStream::Pair> pair;
    if (kStarts) pair = pair_of(run, operands, results, attributes);
    state->site.execute(ordinal, run.run_id, bound<kStarts>(state->call, operands, results), stream,
                        pair ? &*pair : nullptr);
  });
}

ffi::Error initialize_finish(int32_t ordinal, ffi::RunId run, ffi::RemainingArgs operands,
                             ffi::RemainingRets results, ffi::Dictionary attributes) {
  return guarded(
      [&] { SideStream::of(ordinal).expect_finish(pair_of(run, operands, results, attributes)); });
}

ffi::Error finish(int32_t ordinal, ffi::RunId run, ffi::Context context,
                  ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    SideStream::of(ordinal).finish(stream_of(context, nullptr),
                                   pair_of(run, operands, results, attributes));
  });
}

ffi::Error multiply(int32_t ordinal, ffi::Context context, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, ffi::Dictionary attributes) {
  void* const stream = stream_of(context, nullptr);
  return guarded_in_run(ordinal, stream, [&] {
    BufferList buffers(operands, results, true);
    runtime::multiply(
        binding::product_of(attributes_of(attributes), buffers.all(), registry::device(ordinal)),
        stream);
  });
}

ffi::ErrorOr<std::unique_ptr<BarrierState>> instantiate_barrier(ffi::RemainingArgs,
                                                                ffi::RemainingRets,
                                                                std::string_view group,
                                                                int64_t world) {
  return std::make_unique<BarrierState>(
      Plan{std::string(group), &exchange_named("one_shot", false), uint32_t(world), 1});
}

// Its result is its operand, in place, so that the calls that take it cannot start before it.
ffi::Error barrier(BarrierState* state, int32_t ordinal, ffi::RunId run, ffi::RemainingArgs,
                   ffi::RemainingRets, ffi::Dictionary) {
  return guarded([&] { state->site.barrier(ordinal, run.run_id); });
}

template <ffi::ExecutionStage kStage, class State = SiteState>
auto with_site() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::State<State>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .template Ctx<ffi::RunId>();
}

template <ffi::ExecutionStage kStage>
auto with_run() {
  return ffi::Ffi::Bind<kStage>().template Ctx<ffi::DeviceOrdinal>().template Ctx<ffi::RunId>();
}

auto with_buffers(auto binding) {
  return std::move(binding).RemainingArgs().RemainingRets().Attrs();
}

using enum ffi::ExecutionStage;

XLA_FFI_DEFINE_HANDLER(kInstantiateCall, instantiate<false>,
                       with_buffers(ffi::Ffi::BindInstantiate()));
XLA_FFI_DEFINE_HANDLER(kInitializeCall, initialize<false>, with_buffers(with_site<kInitialize>()));
XLA_FFI_DEFINE_HANDLER(kExecuteCall, execute<false>,
                       with_buffers(with_site<kExecute>().Ctx<ffi::Context>()),
                       {ffi::Traits::kCmdBufferCompatible});

// These stay out of command buffers. XLA records each custom call by itself, and a recording cannot
// end while another stream has a part in it.
XLA_FFI_DEFINE_HANDLER(kInstantiateStart, instantiate<true>,
                       with_buffers(ffi::Ffi::BindInstantiate()));
XLA_FFI_DEFINE_HANDLER(kInitializeStart, initialize<true>, with_buffers(with_site<kInitialize>()));
XLA_FFI_DEFINE_HANDLER(kExecuteStart, execute<true>,
                       with_buffers(with_site<kExecute>().Ctx<ffi::Context>()));
XLA_FFI_DEFINE_HANDLER(kInitializeFinish, initialize_finish, with_buffers(with_run<kInitialize>()));
XLA_FFI_DEFINE_HANDLER(kExecuteFinish, finish,
                       with_buffers(with_run<kExecute>().Ctx<ffi::Context>()));

XLA_FFI_DEFINE_HANDLER(
    kMultiply, multiply,
    with_buffers(ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::Context>()));

XLA_FFI_DEFINE_HANDLER(kInstantiateBarrier, instantiate_barrier,
                       ffi::Ffi::BindInstantiate()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("group")
                           .Attr<int64_t>("world"));
// It must stay out of command buffers, whose replays run no handler.
XLA_FFI_DEFINE_HANDLER(kBarrier, barrier,
                       (with_site<ffi::ExecutionStage::kExecute, BarrierState>()
                            .RemainingArgs()
                            .RemainingRets()
                            .Attrs()));

}  // namespace

Handlers handlers() {
  static XLA_FFI_TypeInfo site_type = ffi::MakeTypeInfo<SiteState>();
  return {reinterpret_cast<void*>(kInstantiateCall), reinterpret_cast<void*>(kInitializeCall),
          reinterpret_cast<void*>(kExecuteCall), &SiteState::id, &site_type};
}

Handlers start_handlers() {
  return {reinterpret_cast<void*>(kInstantiateStart), reinterpret_cast<void*>(kInitializeStart),
          reinterpret_cast<void*>(kExecuteStart), nullptr, nullptr};
}

Handlers finish_handlers() {
  return {nullptr, reinterpret_cast<void*>(kInitializeFinish),
          reinterpret_cast<void*>(kExecuteFinish), nullptr, nullptr};
}

Handlers product_handlers() {
  return {nullptr, nullptr, reinterpret_cast<void*>(kMultiply), nullptr, nullptr};
}

Handlers barrier_handlers() {
  static XLA_FFI_TypeInfo site_type = ffi::MakeTypeInfo<BarrierState>();
  return {reinterpret_cast<void*>(kInstantiateBarrier), nullptr, reinterpret_cast<void*>(kBarrier),
          &BarrierState::id, &site_type};
}

}  // namespace car
