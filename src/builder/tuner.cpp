#include "builder/tuner.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <limits>
#include <utility>

#include "core/fail.h"
#include "core/hash.h"
#include "core/thread_pool.h"

namespace burnish::builder {
namespace {

/// Differences below this are noise, so the likelier candidate keeps them.
constexpr double kTie = 1.02;
/// What it takes to unseat an earlier engine's choice.
constexpr double kClearWin = 1.05;

/// Whether the search behind a record tried all that this one would, and nothing that it may not.
bool covers(const backend::SearchOptions& recorded, const backend::SearchOptions& wanted) {
  return recorded.level >= wanted.level && recorded.workspace_limit >= wanted.workspace_limit &&
         recorded.disabled_libraries == wanted.disabled_libraries;
}

/// Each symbol at its greatest size, or at the tuned one if it has no limit.
Sizes largest_sizes(const kernel::Problem& problem, Sizes sizes) {
  for (const Dim symbol : problem.symbols()) {
    if (symbol.range().high != kUnbounded) sizes[symbol.name()] = symbol.range().high;
  }
  return sizes;
}

std::string shape_text(const kernel::Problem& problem, const Sizes& sizes) {
  const auto at = [&](Dim size) { return evaluate(size, sizes); };
  if (const kernel::Product* product = problem.product()) {
    return fmt::format("batch={} m={} n={} k={} taps={}", at(product->batch), at(product->rows()),
                       at(product->columns), at(product->depth), product->taps());
  }
  if (const kernel::StemProblem* stem = problem.stem()) {
    const kernel::Product& product = stem->product;
    return fmt::format("stem m={} n={} k={} taps={}{}", at(product.rows()), at(product.columns),
                       at(product.depth), product.taps(), stem->pool.empty() ? "" : " pooled");
  }
  if (const kernel::AttentionProblem* attention = problem.attention()) {
    return fmt::format("batch={} heads={} queries={} keys={} width={}", at(attention->batch),
                       at(attention->heads), at(attention->queries), at(attention->keys),
                       attention->width);
  }
  std::string outer = to_string(evaluate(kernel::extents(problem.kernel.outer), sizes));
  if (problem.kernel.inner.empty()) return outer;
  return outer + " over " + to_string(evaluate(kernel::extents(problem.kernel.inner), sizes));
}

std::string outline_of(const kernel::Problem& problem, const Sizes& sizes) {
  return fmt::format("{} {} {}", problem.kind(), to_string(problem.dtype()),
                     shape_text(problem, sizes));
}

}  // namespace

Tuner::Tuner(backend::Backend& backend, backend::SearchOptions search, TunePolicy policy,
             const Tuning& known, const Guidance& guidance, const Reporter& reporter, size_t room)
    : backend_(backend),
      search_(std::move(search)),
      workspace_limit_(std::min(search_.workspace_limit, room)),
      policy_(policy),
      known_(known),
      guidance_(guidance),
      reporter_(reporter),
      device_(backend.fingerprint()) {
  for (const Tuning* tuning : {&known, &guidance.earlier}) {
    for (const auto& [key, bytes] : tuning->code) code_.insert(key, *bytes);
  }
}

size_t Tuner::add(const kernel::Problem& problem, const Sizes& opt, const std::string& source,
                  bool timed, const std::string& forced) {
  Sizes sizes;
  std::string text = device_ + "\n" + problem.key();
  for (const Dim symbol : problem.symbols()) {
    sizes[symbol.name()] = evaluate(symbol, opt);
    text += fmt::format("\n{}={}", symbol.name(), sizes[symbol.name()]);
  }
  if (search_.streams > 1) text += fmt::format("\nstreams {}", search_.streams);
  if (!timed) text += "\nuntimed";
  if (!forced.empty()) text += "\nforced " + forced;
  const auto [entry, added] = numbers_.try_emplace(digest(text), tasks_.size());
  if (added) tasks_.push_back({&problem, std::move(sizes), entry->first, source, timed, forced});
  return entry->second;
}

void Tuner::run(const std::function<void()>& after_each) {
  find_incumbents();
  restore();
  list_candidates();
  prepare_all("compiling");
  std::vector<Task*> open;
  for (Task& task : tasks_) {
    if (!task.choice.routine) open.push_back(&task);
  }
  for (size_t i = 0; i < open.size(); ++i) {
    decide(*open[i]);
    if (after_each) after_each();
    reporter_.progress("tuning", i + 1, open.size());
  }
  backend_.end_tuning();
  const Tuning& source = guidance_.earlier.software.contains(device_) ? guidance_.earlier : known_;
  const bool replayed = open.empty() && source.software.contains(device_);
  chosen_.software[device_] = replayed ? source.software.at(device_) : backend_.software();
}

std::string Tuner::label(const Task& task) {
  return fmt::format("{} \"{}\" ({} {})", task.problem->kind(), task.source,
                     to_string(task.problem->dtype()), shape_text(*task.problem, task.sizes));
}

void Tuner::log(const Task& task, const std::string& tactic, const std::string& outcome) const {
  if (!reporter_.on_log) return;
  reporter_.log(LogLevel::debug, fmt::format("{}: {}: {}", label(task), tactic, outcome));
}

void Tuner::prepare(const Task& task, Candidate& candidate) {
  try {
    const auto routine = backend_.prepare(*task.problem, task.sizes, candidate.tactic, code_);
    candidate.workspace = std::max(routine->workspace(task.sizes),
                                   routine->workspace(largest_sizes(*task.problem, task.sizes)));
    candidate.routine = routine;
  } catch (const Error& error) {
    candidate.failure = error.what();
    candidate.error = std::current_exception();
  }
}

void Tuner::prepare_all(const std::string& phase) {
  std::vector<std::pair<const Task*, Candidate*>> jobs;
  for (Task& task : tasks_) {
    for (Candidate& candidate : task.candidates) jobs.emplace_back(&task, &candidate);
  }
  if (jobs.empty()) return;
  // A layer's library candidates share a kernel. Side by side, each would compile it.
  std::ranges::stable_sort(
      jobs, {}, [](const auto& job) { return job.second - job.first->candidates.data(); });
  reporter_.progress(phase, 0, jobs.size());
  std::atomic<size_t> done{0};
  std::atomic<bool> stopped{false};
  // This thread only reports, so a callback that throws is heard before any further job starts.
  std::future<void> work = std::async(std::launch::async, [&] {
    ThreadPool pool(static_cast<int>(std::min<size_t>(usable_cores(), jobs.size())));
    pool.run(std::ssize(jobs), [&](int64_t job, int /*thread*/) {
      if (!stopped) prepare(*jobs[job].first, *jobs[job].second);
      ++done;
    });
  });
  try {
    while (work.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
      reporter_.progress(phase, std::min(done.load(), jobs.size() - 1), jobs.size());
  } catch (...) {
    stopped = true;
    throw;
  }
  work.get();
  reporter_.progress(phase, jobs.size(), jobs.size());
}

std::vector<std::string> Tuner::on_offer(const Task& task) const {
  std::vector<std::string> tactics = backend_.candidates(*task.problem, task.sizes, search_);
  backend::SearchOptions widest = search_;
  widest.level = backend::SearchOptions::kHighestLevel;
  for (std::string& tactic : backend_.candidates(*task.problem, task.sizes, widest)) {
    if (std::ranges::count(tactics, tactic) == 0) tactics.push_back(std::move(tactic));
  }
  return tactics;
}

void Tuner::find_incumbents() {
  const auto is_usable = [&](const Record& record) {
    return record.device == device_ &&
           std::ranges::none_of(search_.disabled_libraries, [&](const std::string& library) {
             return record.tactic.starts_with(library + ":");
           });
  };
  const std::map<std::string, Record>& records = guidance_.earlier.records;
  if (records.empty()) return;
  std::multimap<std::string, const Record*> by_outline;
  for (const auto& [key, record] : records) {
    if (is_usable(record)) by_outline.emplace(record.outline, &record);
  }
  size_t found = 0;
  for (Task& task : tasks_) {
    if (const auto same = records.find(task.key); same != records.end()) {
      if (is_usable(same->second)) task.incumbents = {&same->second};
    } else if (task.timed && task.forced.empty()) {
      // A problem that only looks alike may differ in what a tactic takes for granted.
      const auto [first, last] = by_outline.equal_range(outline_of(*task.problem, task.sizes));
      const auto offered = first == last ? std::vector<std::string>() : on_offer(task);
      for (const auto& entry : std::ranges::subrange(first, last)) {
        if (std::ranges::count(offered, entry.second->tactic) > 0)
          task.incumbents.push_back(entry.second);
      }
    }
    found += task.incumbents.empty() ? 0 : 1;
  }
  reporter_.log(found == 0 ? LogLevel::warning : LogLevel::info,
                fmt::format("the reused engine has a choice for {} of {} distinct layers on {}",
                            found, tasks_.size(), device_));
}

const Record* Tuner::record_to_replay(const Task& task) const {
  if (!task.incumbents.empty())
    return guidance_.retune && task.timed ? nullptr : task.incumbents.front();
  const auto found = known_.records.find(task.key);
  return found != known_.records.end() && covers(found->second.search, search_) ? &found->second
                                                                                : nullptr;
}

void Tuner::restore() {
  for (Task& task : tasks_) {
    if (const Record* record = record_to_replay(task)) task.candidates.push_back({record->tactic});
  }
  prepare_all("loading kernels");
  for (Task& task : tasks_) {
    if (task.candidates.empty()) continue;
    const Candidate stored = std::move(task.candidates.front());
    task.candidates.clear();
    const Record& record = *record_to_replay(task);
    if (!stored.routine) {
      log(task, stored.tactic, "the stored choice failed: " + stored.failure);
    } else if (stored.workspace <= workspace_limit_ ||
               record.search.workspace_limit == workspace_limit_) {
      chosen_.records[task.key] = record;
      adopt(task, {stored.routine, record.tactic, record.microseconds});
      log(task, stored.tactic, fmt::format("stored, {:.2f} us", record.microseconds));
    }
  }
}

void Tuner::list_candidates() {
  if (std::ranges::all_of(tasks_, [](const Task& task) { return task.choice.routine != nullptr; }))
    return;
  std::vector<const Task*> contested;
  for (Task& task : tasks_) {
    if (task.choice.routine) continue;
    reporter_.progress("listing tactics", &task - tasks_.data(), tasks_.size());
    backend::SearchOptions search = search_;
    if (policy_ == TunePolicy::never || !task.timed) search.level = 0;
    for (std::string& tactic : backend_.candidates(*task.problem, task.sizes, search)) {
      task.candidates.push_back({std::move(tactic)});
    }
    const auto enter = [&](const std::string& tactic) {
      if (std::ranges::count(task.candidates, tactic, &Candidate::tactic) == 0)
        task.candidates.push_back({tactic});
    };
    if (policy_ != TunePolicy::never && task.timed) {
      for (const Record* incumbent : task.incumbents) enter(incumbent->tactic);
      if (!task.forced.empty() && std::ranges::count(on_offer(task), task.forced) > 0)
        enter(task.forced);
    }
    if (task.candidates.empty())
      fail<UnsupportedError>("{}: {} has no tactic for it", label(task), device_);
    task.guessed = task.timed && search.level != search_.level;
    if (task.candidates.size() > 1 || task.guessed) contested.push_back(&task);
  }
  reporter_.progress("listing tactics", tasks_.size(), tasks_.size());
  if (contested.empty()) return;
  const std::string missing = fmt::format("{} of {} distinct layers have no tuning for {}",
                                          contested.size(), tasks_.size(), device_);
  if (policy_ == TunePolicy::error) {
    fail(
        "{}, among them {}; load the engine once with the tuning policy \"missing\" and save it "
        "again",
        missing, label(*contested.front()));
  }
  reporter_.log(LogLevel::info,
                missing + (policy_ == TunePolicy::never ? "; taking the cost model's guess"
                                                        : "; timing their tactics"));
}

void Tuner::decide(Task& task) {
  // The first that could be prepared is the reference for results, even if it may not win.
  std::vector<const Candidate*> runners;
  size_t eligible = 0;
  for (const Candidate& candidate : task.candidates) {
    const bool fits = candidate.workspace <= workspace_limit_;
    if (!candidate.routine) {
      log(task, candidate.tactic, "failed: " + candidate.failure);
      continue;
    }
    if (!fits) {
      short_of_memory_ |= candidate.workspace <= search_.workspace_limit;
      log(task, candidate.tactic,
          fmt::format("needs {} bytes of workspace, over the limit", candidate.workspace));
    }
    if (fits || runners.empty()) runners.push_back(&candidate);
    eligible += fits ? 1 : 0;
  }
  if (runners.empty()) {
    with_location(label(task), [&] { std::rethrow_exception(task.candidates.front().error); });
  }
  const Candidate& first = *runners.front();
  Choice choice = runners.size() > 1 ? race(task, runners) : Choice{first.routine, first.tactic};
  if (runners.size() == 1 && eligible == 1) log(task, first.tactic, "the only candidate");
  const bool over_limit = choice.routine == first.routine && eligible < runners.size();
  if (!task.guessed) {
    chosen_.records[task.key] = {device_, choice.tactic, choice.microseconds, search_,
                                 outline_of(*task.problem, task.sizes)};
  }
  adopt(task, std::move(choice));
  if (over_limit) {
    reporter_.log(LogLevel::warning,
                  fmt::format("{}: no tactic works within the workspace limit of {} bytes, so it "
                              "takes {}",
                              label(task), workspace_limit_, first.workspace));
  }
  task.candidates.clear();
}

std::vector<backend::Measurement> Tuner::measure(const Task& task,
                                                 const std::vector<const Candidate*>& runners) {
  std::vector<const backend::Routine*> routines;
  routines.reserve(runners.size());
  for (const Candidate* runner : runners) routines.push_back(runner->routine.get());
  std::vector<backend::Measurement> means =
      backend_.measure(*task.problem, task.sizes, routines, search_.streams);
  for (int repeat = 2; repeat <= guidance_.timing_repeats; ++repeat) {
    const auto again = backend_.measure(*task.problem, task.sizes, routines, search_.streams);
    for (size_t i = 0; i < means.size(); ++i) {
      if (!again[i].microseconds) means[i] = again[i];
      if (std::optional<double>& mean = means[i].microseconds)
        *mean += (*again[i].microseconds - *mean) / repeat;
    }
  }
  return means;
}

Choice Tuner::race(const Task& task, const std::vector<const Candidate*>& runners) {
  std::vector<backend::Measurement> results;
  try {
    results = measure(task, runners);
  } catch (const OutOfMemoryError& error) {
    const bool is_first = !std::exchange(short_of_memory_, true);
    reporter_.log(is_first ? LogLevel::warning : LogLevel::info,
                  fmt::format("{}: taking the cost model's guess: {}", label(task), error.what()));
    return {runners.front()->routine, runners.front()->tactic};
  }
  tactics_timed_ += runners.size();

  constexpr double kLost = std::numeric_limits<double>::infinity();
  std::vector<double> times;
  for (size_t i = 0; i < runners.size(); ++i) {
    const double time = results[i].microseconds.value_or(kLost);
    log(task, runners[i]->tactic,
        time == kLost ? "rejected: " + results[i].failure : fmt::format("{:.2f} us", time));
    times.push_back(runners[i]->workspace <= workspace_limit_ ? time : kLost);
  }
  const double best = std::ranges::min(times);
  if (best == kLost && !results.front().microseconds) {
    fail<DeviceError>("{}: no tactic works on {}; {} failed: {}", label(task), device_,
                      runners.front()->tactic, results.front().failure);
  }
  size_t winner = 0;
  while (times[winner] > best * kTie) ++winner;
  double bar = best * kClearWin;
  for (size_t i = 0; i < runners.size(); ++i) {
    if (times[i] == kLost) continue;
    const bool is_forced = runners[i]->tactic == task.forced;
    const bool held = std::ranges::count(task.incumbents, runners[i]->tactic, &Record::tactic) > 0;
    if (!is_forced && !(held && times[i] <= bar)) continue;
    winner = i;
    bar = is_forced ? 0 : times[i];
  }
  const double time = results[winner].microseconds.value_or(0);
  log(task, runners[winner]->tactic, fmt::format("chosen, {:.2f} us", time));
  return {runners[winner]->routine, runners[winner]->tactic, time};
}

void Tuner::adopt(Task& task, Choice choice) {
  for (const std::string& key : choice.routine->code_keys()) {
    if (backend::CodeCache::Code code = code_.find(key)) chosen_.code[key] = std::move(code);
  }
  task.choice = std::move(choice);
}

}  // namespace burnish::builder
