#include "base/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace braise {
namespace {

constexpr std::array kQueuedSignals = {SIGINT, SIGTERM, SIGHUP, SIGTSTP};

std::atomic<int> signal_pipe = -1;

void queue_signal(int number) {
  const int saved = errno;
  const auto byte = static_cast<char>(number);
  [[maybe_unused]] const ssize_t written = ::write(signal_pipe, &byte, 1);
  errno = saved;
}

void open_pipe(Descriptor& read_end, Descriptor& write_end, int flags = 0) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | flags) != 0) fail("cannot make a pipe: {}", std::strerror(errno));
  read_end = Descriptor(ends[0]);
  write_end = Descriptor(ends[1]);
}

std::vector<char*> null_terminated(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1, nullptr);
  for (size_t at = 0; at < words.size(); ++at) pointers[at] = const_cast<char*>(words[at].c_str());
  return pointers;
}

std::vector<std::string> environment_with(const std::map<std::string, std::string>& additions) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!additions.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : additions) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

// Runs between fork and exec, where nothing may allocate.
[[noreturn]] void become(char* const* arguments, char* const* environment,
                         const std::array<Descriptor, 3>& streams, pid_t parent) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(1);
  for (int stream = 0; stream < 3; ++stream) {
    ::dup2(streams[stream].get(), stream);
    ::fcntl(stream, F_SETFD, 0);  // dup2 keeps the flag when the two are the same.
  }
  for (const int number : kQueuedSignals) std::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::execve(arguments[0], arguments, environment);
  const char* cause = std::strerror(errno);
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, cause, std::strlen(cause));
  ::_exit(127);
}

}  // namespace

fs::path program_folder() {
  return fs::read_symlink("/proc/self/exe").parent_path();
}

void Descriptor::close() {
  if (value_ >= 0) ::close(std::exchange(value_, -1));
}

SignalQueue::SignalQueue() {
  open_pipe(read_end_, write_end_, O_NONBLOCK);
  signal_pipe = write_end_.get();
  const auto handle = [&](int number, void (*handler)(int)) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) return;
    earlier_actions_.emplace_back(number, action);
    action.sa_handler = handler;
    action.sa_flags = SA_RESTART;
    ::sigaction(number, &action, nullptr);
  };
  for (const int number : kQueuedSignals) handle(number, queue_signal);
  handle(SIGPIPE, SIG_IGN);
}

SignalQueue::~SignalQueue() {
  for (const auto& [number, action] : earlier_actions_) ::sigaction(number, &action, nullptr);
}

int SignalQueue::take() const {
  unsigned char number = 0;
  return ::read(read_end_.get(), &number, 1) == 1 ? number : 0;
}

ChildProcess::ChildProcess(const std::vector<std::string>& arguments, std::string input,
                           const std::map<std::string, std::string>& environment) {
  const std::vector<std::string> entries = environment_with(environment);
  const std::vector<char*> argv = null_terminated(arguments);
  const std::vector<char*> envp = null_terminated(entries);
  std::array<Descriptor, 3> theirs;
  open_pipe(theirs[0], input_.descriptor);
  open_pipe(outputs_[0].descriptor, theirs[1]);
  open_pipe(outputs_[1].descriptor, theirs[2]);
  ::fcntl(input_.descriptor.get(), F_SETFL, O_NONBLOCK);
  input_.unread = std::move(input);

  // Until the child has reset them, our handlers would run in it too, and queue a signal twice.
  sigset_t all;
  sigset_t earlier;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &earlier);
  const pid_t parent = ::getpid();
  id_ = ::fork();
  if (id_ == 0) become(argv.data(), envp.data(), theirs, parent);
  const int cause = errno;
  ::pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
  if (id_ < 0) fail("cannot start {}: {}", arguments[0], std::strerror(cause));
  ::setpgid(id_, id_);  // Whichever of us runs first, the group exists from here on.
}

ChildProcess::~ChildProcess() {
  signal_group(SIGKILL);
  if (id_ > 0) wait();
}

void ChildProcess::signal(int number) const {
  if (id_ > 0) ::kill(id_, number);
}

void ChildProcess::signal_group(int number) const {
  if (id_ > 0) ::kill(-id_, number);
}

int ChildProcess::wait() {
  int status = W_EXITCODE(kExitFailure, 0);
  while (::waitpid(id_, &status, 0) < 0 && errno == EINTR) {
  }
  id_ = -1;
  return status;
}

ChildProcess::Notice ChildProcess::next(const SignalQueue& signals) {
  while (true) {
    if (const int number = signals.take()) return {Notice::Kind::kSignal, "", number};
    for (Stream& stream : outputs_) {
      const size_t end = stream.unread.find('\n');
      if (end == std::string::npos) continue;
      Notice notice{&stream == outputs_.data() ? Notice::Kind::kOutputLine : Notice::Kind::kErrorLine,
                    stream.unread.substr(0, end)};
      stream.unread.erase(0, end + 1);
      return notice;
    }
    if (outputs_[0].descriptor.get() < 0 && outputs_[1].descriptor.get() < 0) break;
    transfer(signals);
  }
  const int status = wait();
  if (WIFSIGNALED(status)) return {Notice::Kind::kKilled, "", WTERMSIG(status)};
  return {Notice::Kind::kExited, "", WEXITSTATUS(status)};
}

void ChildProcess::transfer(const SignalQueue& signals) {
  if (input_.unread.empty()) input_.descriptor.close();
  std::array<pollfd, 4> watched = {{{outputs_[0].descriptor.get(), POLLIN, 0},
                                    {outputs_[1].descriptor.get(), POLLIN, 0},
                                    {input_.descriptor.get(), POLLOUT, 0},
                                    {signals.descriptor(), POLLIN, 0}}};
  if (::poll(watched.data(), watched.size(), -1) < 0) {
    if (errno == EINTR) return;
    fail("cannot wait for a child process: {}", std::strerror(errno));
  }
  for (size_t at = 0; at < outputs_.size(); ++at) {
    if (watched[at].revents == 0) continue;
    Stream& stream = outputs_[at];
    std::array<char, 1 << 14> buffer;
    const ssize_t count = ::read(stream.descriptor.get(), buffer.data(), buffer.size());
    if (count > 0) {
      stream.unread.append(buffer.data(), count);
    } else if (count == 0 || errno != EINTR) {
      if (!stream.unread.empty()) stream.unread += '\n';
      stream.descriptor.close();
    }
  }
  if (watched[2].revents != 0) {
    const ssize_t count = ::write(input_.descriptor.get(), input_.unread.data(), input_.unread.size());
    if (count >= 0) input_.unread.erase(0, count);
    if (count < 0 && errno == EPIPE)
      input_.unread.clear();  // Its exit status will say why it stopped reading.
  }
}

}  // namespace braise
