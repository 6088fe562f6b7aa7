#pragma once

#include <sys/types.h>

#include <array>
#include <csignal>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"

namespace braise {

// The folder that holds the running program.
fs::path program_folder();

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int value = -1) : value_(value) {}
  ~Descriptor() { close(); }
  Descriptor(Descriptor&& other) noexcept : value_(std::exchange(other.value_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }

  int get() const { return value_; }  // -1 once closed
  void close();

 private:
  int value_;
};

// While one exists (and only one may), SIGINT, SIGTERM, SIGHUP and SIGTSTP wait in it instead of acting, and
// a broken pipe is an error instead of a signal. A SIGHUP that was ignored, as under nohup, stays ignored.
class SignalQueue {
 public:
  SignalQueue();
  ~SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;

  int descriptor() const { return read_end_.get(); }
  int take() const;  // 0 if none waits.

 private:
  Descriptor read_end_;
  Descriptor write_end_;
  std::vector<std::pair<int, struct sigaction>> earlier_actions_;
};

// A program whose output we read by lines. It has its own process group, so that the terminal's signals reach
// only us, and it is killed when this object or the thread that made it ends, however that happens.
class ChildProcess {
 public:
  struct Notice {
    enum class Kind { kOutputLine, kErrorLine, kSignal, kExited, kKilled };
    Kind kind;
    std::string line;  // Without its line feed.
    int number = 0;    // The signal that we received, the exit status, or the signal that killed it.
  };

  // `input` is all of its standard input, and `environment` is added to ours.
  ChildProcess(const std::vector<std::string>& arguments, std::string input,
               const std::map<std::string, std::string>& environment);
  ~ChildProcess();
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  // Waits for the next thing to happen. kExited or kKilled comes last, after all of the output.
  Notice next(const SignalQueue& signals);

  void signal(int number) const;
  void signal_group(int number) const;

 private:
  struct Stream {
    Descriptor descriptor;
    std::string unread;
  };

  void transfer(const SignalQueue& signals);
  int wait();

  pid_t id_ = -1;
  Stream input_;
  std::array<Stream, 2> outputs_;  // stdout, stderr
};

}  // namespace braise
