// Which initializers the user has replaced with SessionOptions::AddInitializer. The graph still shows the
// model's values for those, and only a run's inputs carry the user's, so they are not constants to us.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "plugin/api.h"

namespace coreml_ep::plugin {

class ReplacedWeights {
 public:
  explicit ReplacedWeights(const OrtSessionOptions* options);
  bool contains(const std::string& name);

 private:
  float element_ = 0;
  std::shared_ptr<OrtValue> probe_;
  std::shared_ptr<OrtSessionOptions> options_;  // our own copy
  std::map<std::string, bool> answers_;
};

}  // namespace coreml_ep::plugin
