// The status line, and the escaping of text that is not safe to print.
#include "base/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace braise {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kRedrawInterval = std::chrono::milliseconds(100);
constexpr auto kPlainLineInterval = std::chrono::seconds(5);
constexpr std::string_view kEraseLine = "\r\x1b[K";

std::mutex mutex;
std::string drawn_status;
RewordedWarnings::Reword reword_warning;
std::optional<Clock::time_point> last_status_time;

// A closed stderr is no reason to stop the work that it reports on.
void write_stderr(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stderr);
}

// A line that wraps cannot be erased. Characters from U+0800 on are taken to be two columns wide.
std::string fit_one_line(std::string text) {
  winsize size{};
  const int columns = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
  int used = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    if (byte < ' ') text[at] = ' ';
    used += byte >= 0xe0 ? 2 : (byte & 0xc0) == 0x80 ? 0 : 1;
    if (used >= columns) text.resize(at);
  }
  return text;
}

void erase_status() {
  if (!drawn_status.empty()) write_stderr(kEraseLine);
  drawn_status.clear();
  last_status_time.reset();
}

}  // namespace

bool status_is_live() {
  static const bool live = [] {
    const char* kind = std::getenv("TERM");
    return ::isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::strcmp(kind, "dumb") != 0);
  }();
  return live;
}

void show_status(const std::string& text) {
  const std::scoped_lock lock(mutex);
  const auto now = Clock::now();
  if (status_is_live()) {
    if (last_status_time && now - *last_status_time < kRedrawInterval) return;
    drawn_status = fit_one_line(printable(text));
    write_stderr(fmt::format("{}{}", kEraseLine, drawn_status));
  } else if (last_status_time) {
    if (now - *last_status_time < kPlainLineInterval) return;
    write_stderr(printable(text) + "\n");
  }
  last_status_time = now;
}

void clear_status() {
  const std::scoped_lock lock(mutex);
  erase_status();
}

void print_message(std::string_view text) {
  const std::scoped_lock lock(mutex);
  write_stderr(
      fmt::format("{}{}\n{}", drawn_status.empty() ? "" : kEraseLine, printable(text), drawn_status));
}

void print_warning(std::string_view text) {
  std::string warning(text);
  if (const std::scoped_lock lock(mutex); reword_warning) warning = reword_warning(warning);
  print_message("warning: " + warning);
}

RewordedWarnings::RewordedWarnings(Reword reword) {
  const std::scoped_lock lock(mutex);
  outer_ = std::exchange(reword_warning, std::move(reword));
}

RewordedWarnings::~RewordedWarnings() {
  const std::scoped_lock lock(mutex);
  reword_warning = std::move(outer_);
}

void print_result(std::string_view text) {
  static const bool to_terminal = ::isatty(STDOUT_FILENO) != 0;
  const std::scoped_lock lock(mutex);
  erase_status();
  const std::string shown = to_terminal ? printable(text) : std::string(text);
  if (std::fwrite(shown.data(), 1, shown.size(), stdout) != shown.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t valid = std::min(find_invalid_utf8(text), text.size());
    for (size_t at = 0; at < valid; ++at) {
      const auto byte = static_cast<unsigned char>(text[at]);
      if (byte == 0xc2 && static_cast<unsigned char>(text[at + 1]) < 0xa0) {  // U+0080 to U+009F
        shown += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[++at]));
      } else if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f) {
        shown += fmt::format("\\x{:02x}", byte);
      } else {
        shown += text[at];
      }
    }
    if (valid == text.size()) break;
    shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[valid]));
    text.remove_prefix(valid + 1);
  }
  return shown;
}

}  // namespace braise
