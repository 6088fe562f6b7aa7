// Threads post each answer to a service, and ask again after a failure that may pass.
#include <cmath>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/random.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "rewards/remote/service.h"

namespace braise {
namespace {

constexpr int64_t kUsualWorkers = 16;
constexpr double kFirstPauseSeconds = 0.5;
constexpr double kLongestPauseSeconds = 60;
constexpr size_t kLongestQuote = 300;

// A wrong address, a missing permission or a refused input stays so.
bool may_pass(long status) {
  return status < 300 || status == 408 || status == 424 || status == 429 || status >= 500;
}

class RemoteScorer : public Scorer {
 public:
  RemoteScorer(Service service, const RewardSpec& reward)
      : service_(std::move(service)), timeout_seconds_(reward.timeout_seconds), retries_(reward.retries) {
    for (int64_t left = reward.workers > 0 ? reward.workers : kUsualWorkers; left > 0; --left)
      workers_.emplace_back([this, connection = JsonConnection()](const std::stop_token& stop) mutable {
        work(connection, stop);
      });
  }

  // All are asked to stop before any is waited for.
  ~RemoteScorer() override { std::ranges::for_each(workers_, &std::jthread::request_stop); }

  void submit(const Question& question, const std::string& answer, Receiver receiver) override {
    Task task{.id = next_id_++, .where = question.where, .receiver = std::move(receiver)};
    task.failure = refusal_of([&] { task.body = json_text(service_.request(task.id, question, answer)); });
    ++unreceived_;
    const std::lock_guard lock(mutex_);
    (task.failure.empty() ? waiting_ : done_).push_back(std::move(task));
    changed_.notify_all();
  }

  bool wait(std::chrono::milliseconds time, bool /*all_submitted*/) override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, time, [&] { return done_.size() == unreceived_; });
    const std::deque<Task> done = std::exchange(done_, {});
    lock.unlock();
    unreceived_ -= done.size();
    for (const Task& task : done) {
      task.failure.empty() ? task.receiver.on_reward(task.reward)
                           : task.receiver.on_failure(fmt::format("{} did not score {}: {}", service_.name,
                                                                  task.where, task.failure));
    }
    return unreceived_ == 0;
  }

 private:
  struct Task {
    int64_t id;
    std::string where, body;
    Receiver receiver;
    double reward = 0;
    std::string failure;
  };

  void work(JsonConnection& connection, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !waiting_.empty(); }) && !stop.stop_requested()) {
      Task task = std::move(waiting_.front());
      waiting_.pop_front();
      for (int64_t tries = 1; !stop.stop_requested(); ++tries) {
        lock.unlock();
        const Reply reply = connection.send(service_.endpoint, task.body, timeout_seconds_,
                                            [&] { return stop.stop_requested(); });
        task.failure = take(reply, task);
        lock.lock();
        if (task.failure.empty() || !may_pass(reply.status)) break;
        if (tries > retries_) {
          task.failure += fmt::format(" ({} in all)", count_of(tries, "attempt"));
          break;
        }
        changed_.wait_for(lock, stop, pause_after(tries, reply, task.id), [] { return false; });
      }
      done_.push_back(std::move(task));
      changed_.notify_all();
    }
  }

  // Pauses double, and differ between requests so that those which were throttled together come back apart.
  static std::chrono::duration<double> pause_after(int64_t tries, const Reply& reply, int64_t id) {
    const double spread = 0.5 + static_cast<double>(random_word(id, tries) % 1000) / 1000;
    const double usual = kFirstPauseSeconds * std::exp2(static_cast<double>(tries - 1)) * spread;
    return std::chrono::duration<double>(
        std::min(kLongestPauseSeconds, std::max(usual, reply.retry_after_seconds)));
  }

  // Sets the task's reward, or returns what is wrong.
  std::string take(const Reply& reply, Task& task) const {
    if (reply.status == 0)
      return reply.body + (reply.timed_out ? " (model.objective.reward_timeout_seconds)" : "");
    const std::string quote = printable(reply.body.substr(0, kLongestQuote));
    if (reply.status >= 300) return fmt::format("HTTP {} `{}`", reply.status, quote);
    const std::string fault = refusal_of([&] {
      task.reward = service_.read(
          task.id, unless_refused([&] { return parse_json(reply.body, "the reply"); }).value_or(Json()));
    });
    return fault.empty() ? "" : fmt::format("it replied `{}`, but {}", quote, fault);
  }

  const Service service_;
  const double timeout_seconds_;
  const int64_t retries_;
  int64_t next_id_ = 0;
  size_t unreceived_ = 0;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Task> waiting_, done_;
  std::vector<std::jthread> workers_;  // Last: they use the rest.
};

}  // namespace

std::unique_ptr<Scorer> make_remote_scorer(const RewardPart& part, const RewardSpec& reward,
                                           const Variables& environment) {
  const auto make = part.judge ? judge_service : part.lambda_arn.empty() ? address_service : lambda_service;
  return std::make_unique<RemoteScorer>(make(part, environment), reward);
}

}  // namespace braise
