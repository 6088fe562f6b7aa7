// Results go to stdout; progress and messages go to stderr. Every function is safe to call from several
// threads.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace braise {

// Whether stderr is a terminal that can redraw a line.
bool status_is_live();

// Says what is going on now, and is cheap enough to call often. On a terminal each call replaces the last;
// elsewhere a plain line appears every few seconds, so quick work prints nothing.
void show_status(const std::string& text);
void clear_status();

// A line that stays on stderr, above the status.
void print_message(std::string_view text);
void print_warning(std::string_view text);

// While one lives, each warning passes through `reword`.
class RewordedWarnings {
 public:
  using Reword = std::function<std::string(const std::string&)>;

  explicit RewordedWarnings(Reword reword);
  RewordedWarnings(const RewordedWarnings&) = delete;
  RewordedWarnings& operator=(const RewordedWarnings&) = delete;
  ~RewordedWarnings();

 private:
  Reword outer_;
};

// Writes to stdout at once, adding nothing. A terminal gets printable(text); a pipe gets the very bytes.
void print_result(std::string_view text);

// `text` with visible escapes, such as \x1b, for bytes that are not UTF-8 and for control characters other
// than line feed and tab. Data and models are not trusted with the terminal.
std::string printable(std::string_view text);

// Long work calls one often, with what it is doing now. show_status is one.
using ShowProgress = std::function<void(const std::string&)>;

}  // namespace braise
