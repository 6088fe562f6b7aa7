// Writes and reads a job's outcome file, and tails its log files.
#include "cluster/shared_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "agent/nodes/node_place.h"
#include "base/strings.h"

namespace braise {
namespace {

constexpr int64_t kPieceBytes = 1 << 16;
constexpr auto kPause = std::chrono::milliseconds(500);
// The scheduler is asked less often than the logs are read, to spare it.
constexpr int kPausesBetweenQuestions = 4;

std::string read_piece(std::ifstream& file, int64_t offset, int64_t size) {
  std::string piece(size, '\0');
  file.clear();
  file.seekg(offset).read(piece.data(), size);
  piece.resize(file.gcount());
  return piece;
}

// The offset at which the last `lines` lines start. Subtracts the lines that it finds from `lines`.
int64_t start_of_tail(const fs::path& path, int64_t& lines) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const int64_t size = file ? static_cast<int64_t>(file.tellg()) : 0;
  if (lines == 0 || size == 0) return size;
  for (int64_t end = size - 1; end > 0;) {  // The last byte ends the last line, whatever it is.
    const int64_t start = std::max<int64_t>(0, end - kPieceBytes);
    const std::string piece = read_piece(file, start, end - start);
    for (int64_t at = std::ssize(piece) - 1; at >= 0; --at) {
      if (piece[at] == '\n' && --lines == 0) return start + at + 1;
    }
    end = start;
  }
  --lines;
  return 0;
}

}  // namespace

// A recipe's node that has saved and stopped exits with 0, so that the others can finish saving.
int Backend::leave_node(const Submission& submission, int status, const std::string& cause) const {
  if (status == 0) return 0;
  const fs::path path = fs::path(submission.folder) / kEndingFile;
  const Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  const std::string text = fmt::format("{}\n{}\n", status, cause);
  const bool reported = file.get() < 0 ? errno == EEXIST : ::write(file.get(), text.data(), text.size()) > 0;
  return reported && status == kExitStopped && submission.kind == Workload::Kind::kRecipe ? 0 : status;
}

SubmissionStatus read_outcome(const fs::path& folder, int exit_status) {
  SubmissionStatus status;
  std::ifstream file(folder / kEndingFile);
  if (int reported = 0; file >> reported) {
    exit_status = reported;
    std::getline(file, status.detail, '\0');
    status.detail = trimmed(status.detail);
  }
  status.exit_status = exit_status;
  status.state = exit_status == 0              ? SubmissionState::kCompleted
                 : exit_status == kExitStopped ? SubmissionState::kStopped
                                               : SubmissionState::kFailed;
  return status;
}

void read_logs(const std::function<std::vector<fs::path>()>& list, const LogRequest& request,
               const std::function<bool()>& is_over, const TextSink& sink) {
  std::map<fs::path, int64_t> offsets;
  if (request.tail) {
    int64_t lines = *request.tail;
    const std::vector<fs::path> files = list();
    for (auto path = files.rbegin(); path != files.rend(); ++path)
      offsets[*path] = start_of_tail(*path, lines);
  }
  for (int pauses = 0;; ++pauses) {
    const bool last = !request.follow || (pauses % kPausesBetweenQuestions == 0 && is_over());
    for (const fs::path& path : list()) {
      std::ifstream file(path, std::ios::binary);
      for (std::string piece; !(piece = read_piece(file, offsets[path], kPieceBytes)).empty();) {
        offsets[path] += std::ssize(piece);
        sink(piece);
      }
    }
    if (last) return;
    std::this_thread::sleep_for(kPause);
  }
}

}  // namespace braise
