#pragma once

#include <string_view>
#include <vector>

#include "cpu/path.hpp"

namespace moeq::cpu {

/// The paths that this machine can run, best first.
std::vector<const Path*> runnable_paths();

/// The path with this name. With no name, the one that MOEQ_ISA names, or else the best.
const Path& choose_path(std::string_view name);

/// Which style of Prefetcher suits this CPU.
bool prefers_two_streams();

}  // namespace moeq::cpu
