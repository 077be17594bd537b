// Chooses a tactic for each distinct problem, by record where there is one and else by timing.
#pragma once

#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "builder/tuning.h"
#include "core/reporter.h"

namespace burnish::builder {

struct Choice {
  std::shared_ptr<const backend::Routine> routine;
  std::string tactic;
  double microseconds = 0;
};

class Tuner {
 public:
  /// `known`, `guidance` and `reporter` must outlive the tuner. Callbacks run on the thread that
  /// calls `run`. `room` is what the memory budget leaves for a workspace.
  Tuner(backend::Backend& backend, backend::SearchOptions search, TunePolicy policy,
        const Tuning& known, const Guidance& guidance, const Reporter& reporter, std::size_t room);

  /// Returns the number by which to ask for the choice. Equal problems get the same one. The
  /// problem must outlive the tuner, and `source` names it in messages. Unless `timed`, it takes
  /// the cost model's guess, and nothing runs at these sizes. A `forced` tactic wins if it is on
  /// offer and right.
  std::size_t add(const kernel::Problem& problem, const Sizes& opt, const std::string& source,
                  bool timed = true, const std::string& forced = {});
  /// `after_each` is called whenever `chosen` has gained a layer that was not known.
  void run(const std::function<void()>& after_each = {});

  const Choice& choice(std::size_t number) const { return tasks_[number].choice; }
  /// Every tactic that could be forced on it.
  std::vector<std::string> on_offer(std::size_t number) const { return on_offer(tasks_[number]); }
  /// The records and code of the choices made so far, also after `run` has thrown.
  const Tuning& chosen() const { return chosen_; }
  /// Whether a lack of memory may have changed a choice, which other builds should then not reuse.
  bool was_short_of_memory() const { return short_of_memory_; }
  std::size_t tactics_timed() const { return tactics_timed_; }
  std::size_t kernels_compiled() const { return code_.compilations(); }

 private:
  struct Candidate {
    std::string tactic;
    std::shared_ptr<const backend::Routine> routine;  ///< Null if it could not be prepared.
    std::size_t workspace = 0;
    std::string failure;
    std::exception_ptr error;
  };

  struct Task {
    const kernel::Problem* problem = nullptr;
    Sizes sizes;
    std::string key;
    std::string source;
    bool timed = true;
    std::string forced;
    /// The earlier engine's choices for it, or for problems with its outline.
    std::vector<const Record*> incumbents;
    std::vector<Candidate> candidates;
    /// Whether policy ruled out rivals, in which case the choice is not recorded.
    bool guessed = false;
    Choice choice;
  };

  static std::string label(const Task& task);
  void log(const Task& task, const std::string& tactic, const std::string& outcome) const;
  void prepare(const Task& task, Candidate& candidate);
  void prepare_all(const std::string& phase);
  std::vector<std::string> on_offer(const Task& task) const;
  void find_incumbents();
  const Record* record_to_replay(const Task& task) const;
  void restore();
  void list_candidates();
  void decide(Task& task);
  std::vector<backend::Measurement> measure(const Task& task,
                                            const std::vector<const Candidate*>& runners);
  Choice race(const Task& task, const std::vector<const Candidate*>& runners);
  void adopt(Task& task, Choice choice);

  backend::Backend& backend_;
  backend::SearchOptions search_;
  std::size_t workspace_limit_;
  TunePolicy policy_;
  const Tuning& known_;
  const Guidance& guidance_;
  const Reporter& reporter_;
  std::string device_;
  backend::CodeCache code_;
  std::vector<Task> tasks_;
  std::map<std::string, std::size_t> numbers_;
  Tuning chosen_;
  std::size_t tactics_timed_ = 0;
  bool short_of_memory_ = false;
};

}  // namespace burnish::builder
