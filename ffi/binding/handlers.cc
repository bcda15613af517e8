// The only file that includes XLA's headers.
#include "binding/handlers.h"

#include <array>
#include <memory>
#include <stdexcept>

#include "binding/custom_call.h"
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

Call bound(const CustomCall& call, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::array<Buffer, CustomCall::kMaxBuffers> buffers;
  const size_t count = operands.size() + results.size();
  if (count > buffers.size()) throw std::invalid_argument("the call has too many buffers");
  for (size_t i = 0; i < operands.size(); ++i) {
    buffers[i] = buffer_of(operands.get<ffi::AnyBuffer>(i).value());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers[operands.size() + i] = buffer_of(*results.get<ffi::AnyBuffer>(i).value());
  }
  return call.bind(std::span(buffers).first(count), operands.size());
}

// What XLA keeps for each custom call of a compiled program. Not every backend shows it the
// buffers.
struct SiteState {
  SiteState(binding::Attributes attributes, ffi::RemainingArgs operands, ffi::RemainingRets results)
      : call(std::move(attributes)),
        site(call.plan(), call.description(),
             results.size() ? std::optional(bound(call, operands, results)) : std::nullopt) {}

  const CustomCall call;
  CallSite site;
  static ffi::TypeId id;
};

ffi::TypeId SiteState::id = {};

ffi::ErrorOr<std::unique_ptr<SiteState>> instantiate(ffi::RemainingArgs operands,
                                                     ffi::RemainingRets results,
                                                     ffi::Dictionary attributes) {
  std::unique_ptr<SiteState> state;
  const ffi::Error error = guarded([&] {
    state = std::make_unique<SiteState>(attributes_of(attributes), operands, results);
    if (!state->call.plan().exchange->local) binding::check_program();
  });
  if (error.failure()) return ffi::Unexpected(error);
  return state;
}

ffi::Error initialize(SiteState* state, int32_t ordinal, ffi::RunId run,
                      ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary) {
  return guarded([&] {
    state->site.enter_run(ordinal, run.run_id,
                          [&] { return bound(state->call, operands, results); });
  });
}

ffi::Error execute(SiteState* state, int32_t ordinal, ffi::RunId run, ffi::Context context,
                   ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary) {
  return guarded([&] {
    // The CPU, on which the tests also run these handlers, has no stream.
    auto stream = context.get<ffi::PlatformStream<void*>>();
    state->site.execute(ordinal, run.run_id, bound(state->call, operands, results),
                        stream.has_value() ? *stream : state);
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

XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate,
                       ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER(
    kInitialize, initialize,
    with_site<ffi::ExecutionStage::kInitialize>().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER(kExecute, execute,
                       with_site<ffi::ExecutionStage::kExecute>()
                           .Ctx<ffi::Context>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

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
  return {reinterpret_cast<void*>(kInstantiate), reinterpret_cast<void*>(kInitialize),
          reinterpret_cast<void*>(kExecute), &SiteState::id, &site_type};
}

Handlers barrier_handlers() {
  static XLA_FFI_TypeInfo site_type = ffi::MakeTypeInfo<BarrierState>();
  return {reinterpret_cast<void*>(kInstantiateBarrier), nullptr, reinterpret_cast<void*>(kBarrier),
          &BarrierState::id, &site_type};
}

}  // namespace car
