#include "data/hub.h"

#include "base/error.h"

namespace braise {

fs::path find_model(const std::string& name_or_path, ModelFiles, const std::string&,
                    const std::function<void(const std::string&)>&) {
  if (!fs::is_directory(name_or_path)) refuse("{}: no such model folder", name_or_path);
  return fs::absolute(name_or_path);
}

}  // namespace braise
