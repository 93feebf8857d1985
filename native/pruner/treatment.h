// Decides where the search for kept code starts, and what becomes of the body of each function that it finds.
#pragma once

#include "pruner/host_functions.h"
#include "pruner/selection.h"

namespace kilnjit::pruner {

enum class Treatment {
  kWhole,
  kEmitted,          // It is whole, and in the object file even if nothing calls it.
  kDeclared,         // It loses its body.
  kEmptied,          // It gets an empty body.
  kNotInstantiated,  // The explicit instantiation becomes a declaration.
};

// A Stage is one search through the unit.
enum class Stage {
  kSupported,  // It finds what a support unit supplies: the functions that can be reached without going through one.
  kGuess,      // Every function that it finds counts as called.
  kFinal,      // No further function counts as called.
};

// A Found is a declaration that the search has found, with its place.
struct Found {
  const Declaration& declaration;
  const Entry& entry;  // This is the declaration itself, or the outermost class around it.
  const EnclosingClass* enclosing;
  bool is_in_class;
  bool is_in_template;
};

class Treatments {
 public:
  Treatments(Unit& unit, Outline& outline, const Request& request);

  void start(Stage stage) { stage_ = stage; }
  bool is_guessing() const { return stage_ != Stage::kFinal; }

  bool is_root(const Entry& entry) const;
  // Say whether a support unit must have this member of an ordinary class, whether it is reached or not.
  bool is_wholly_supported(const Entry& entry, const Declaration& member) const;
  Treatment of(const Found& found);
  bool is_only_candidate(const Declaration& function) const;

  std::map<std::string, bool> usable_support;
  std::set<Fingerprint> supported_functions;

 private:
  Treatment of_called(const Found& function);
  bool is_in(const std::set<std::string>& files, const Entry& entry) const;
  bool can_be_supported(const Found& function) const;
  bool is_unneeded_on_device(const Found& function) const;

  const Unit& unit_;
  Outline& outline_;
  const Request& request_;
  HostOnly host_only_;
  std::vector<const Support*> supports_;
  std::unordered_set<Word> device_functions_;
  std::unordered_map<Position, Treatment> guessed_;  // The key is where a declaration starts.
  Stage stage_ = Stage::kGuess;
};

}  // namespace kilnjit::pruner
