// Ends the driver with a JSON line that names the contender at fault, and says why.
#pragma once

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <string>

namespace watchdog {

inline std::string culprit;

// Whatever fails from now on is this contender's doing. An empty name stands for the whole case.
inline void blame(const std::string& name) { culprit = name; }

// Safe in a signal handler.
[[noreturn]] inline void fail(const char* why) {
  auto say = [](const char* text, size_t count) {
    if (write(STDOUT_FILENO, text, count) < 0) _exit(1);
  };
  for (const char* text : {R"({"failed": ")", culprit.c_str(), R"(", "why": ")"}) {
    say(text, std::strlen(text));
  }
  for (; *why; ++why) say(*why < ' ' || *why == '"' || *why == '\\' ? " " : why, 1);
  say("\"}\n", 3);
  _exit(1);
}

// Gives a scope one second. The longest chain of calls takes a few dozen milliseconds.
struct Deadline {
  Deadline() {
    std::signal(SIGALRM, [](int) { fail("hung"); });
    alarm(1);
  }
  ~Deadline() { alarm(0); }
};

}  // namespace watchdog
