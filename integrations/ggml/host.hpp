#pragma once

#include <optional>
#include <string>

namespace moeq::plugin {

/// Why the ggml in this process differs from the one whose headers built the plug-in, if it does.
std::optional<std::string> host_mismatch();

/// Without it, the host's threads and the plug-in's are two teams that spin on the same cores.
bool host_has_openmp();

/// One line on standard error. It does not go through ggml's log, which several hosts turn off.
void say(const std::string& text);

}  // namespace moeq::plugin
