// stress FOLDER WORLD SEED ROUNDS [BUG]: each rank, on its own thread, makes the same random calls
// on one workspace. A round has every exchange once, in a random order. FOLDER keeps their kernels.
#include <algorithm>
#include <cstdio>
#include <thread>

#include "compiler.h"
#include "torn_memory.h"
#include "trial.h"

namespace car {
namespace {

// Small, so that the larger messages travel in pieces.
constexpr uint32_t kWorkspaceBytes = 2 * kControlBytes + (448 << 10);
// The epochs in headers and in flags both wrap early in a run.
constexpr uint64_t kFirstEpoch = (uint64_t{1} << (64 - kFlagEpochShift)) - 12;
constexpr double kTimeoutSeconds = 60;

// The last needs four ranks.
constexpr Route kRoutes[] = {
    {"one_shot"},
    {"multicast_one_shot"},
    {"one_shot_pull"},
    {"two_shot"},
    {"multicast_two_shot"},
    {"fp8_wire"},
    {.exchange = "two_shot", .sharded = true},
    {.exchange = "multicast_two_shot", .sharded = true},
    {.exchange = "fp8_wire", .sharded = true},
    {.exchange = "two_shot", .sharded = true, .halves = Halves::kScatter},
    {.exchange = "two_shot", .sharded = true, .halves = Halves::kGather},
    {.exchange = "multicast_two_shot", .sharded = true, .halves = Halves::kGather},
    {"pipelined"},
    {"multicast_pipelined"},
    {.exchange = "pipelined", .sharded = true},
    {.exchange = "pipelined", .sharded = true, .halves = Halves::kScatter},
    {.exchange = "pipelined", .sharded = true, .halves = Halves::kGather},
    {.exchange = "one_shot", .leaves = true},
    {.exchange = "two_shot", .leaves = true},
    {.exchange = "squares", .leaves = true},
    {"fp8_wire_islands"},
};

const std::map<std::string, torn::Bug> kBugs = {
    {"none", torn::Bug::kNone},
    {"flag_without_release", torn::Bug::kFlagWithoutRelease},
    {"flag_without_acquire", torn::Bug::kFlagWithoutAcquire},
    {"one_staging_buffer", torn::Bug::kOneStagingBuffer},
    {"no_headers", torn::Bug::kNoHeaders},
    {"poll_one_part", torn::Bug::kPollOnePart},
};

using Trials = std::vector<std::unique_ptr<Trial>>;

Trials draw_trials(int world, int rounds, std::mt19937_64& random) {
  std::vector<Route> routes(std::begin(kRoutes), std::end(kRoutes) - (world != 4));
  Trials trials;
  for (int round = 0; round < rounds; ++round) {
    std::ranges::shuffle(routes, random);
    for (Route route : routes) {
      trials.push_back((route.leaves ? leaf_trial : row_trial)(route, world, random));
    }
  }
  return trials;
}

void run_rank(Group& group, int rank, const Trials& trials, uint64_t seed) {
  std::mt19937_64 random(seed);
  for (const auto& trial : trials) {
    if (random() % 4 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(random() % 20));
    trial->launch(group, rank).run(&group);  // any stream but the null one runs in this thread
  }
}

int stress(int world, uint64_t seed, int rounds, torn::Bug bug) {
  std::vector<Control> memory(ceil_div(size_t(world) * kWorkspaceBytes, sizeof(Control)));
  torn::install(reinterpret_cast<char*>(memory.data()), kWorkspaceBytes, seed, bug);
  Group group(uintptr_t(memory.data()), world, kWorkspaceBytes, {}, false);
  for (int rank = 0; rank < world; ++rank) group.reset(rank, kFirstEpoch, kTimeoutSeconds);

  std::mt19937_64 random(seed);
  Trials trials = draw_trials(world, rounds, random);
  for (const auto& trial : trials) trial->launch(group, 0).load(trial->describe());
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < world; ++rank) {
    ranks.emplace_back(run_rank, std::ref(group), rank, std::cref(trials), random());
  }
  ranks.clear();

  int problems = 0;
  auto report = [&](const std::string& heading, const std::string& problem) {
    if (problem.empty()) return;
    std::printf("%s: %s\n", heading.c_str(), problem.c_str());
    ++problems;
  };
  for (int rank = 0; rank < world; ++rank) {
    report("failure", group.failure(rank));
    for (const auto& trial : trials) {
      report("wrong result in " + trial->describe(), trial->mistake(rank));
    }
  }
  std::printf("calls=%zu kernels=%lu partial_words=%lu\n", trials.size(),
              group.epoch(0) - kFirstEpoch, torn::partial_words());
  return problems != 0;
}

}  // namespace
}  // namespace car

int main(int count, char** arguments) {
  const auto bug = car::kBugs.find(count == 6 ? arguments[5] : "none");
  const int world = count == 5 || count == 6 ? std::atoi(arguments[2]) : 0;
  if (world < 2 || world > 4 || bug == car::kBugs.end()) {
    std::fputs("usage: stress FOLDER WORLD SEED ROUNDS [BUG], with 2 to 4 ranks and a BUG of:",
               stderr);
    for (const auto& [name, _] : car::kBugs) std::fprintf(stderr, " %s", name.c_str());
    std::fputs("\n", stderr);
    return 2;
  }
  car::SanitizingCompiler compiler(arguments[1]);
  car::kernels::set_compiler(&compiler);
  return car::stress(world, std::stoull(arguments[3]), std::stoi(arguments[4]), bug->second);
}
