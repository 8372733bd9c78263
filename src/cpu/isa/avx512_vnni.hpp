#pragma once

#include "cpu/isa/avx512.hpp"
#include "cpu/isa/vnni.hpp"

namespace moeq::cpu {
namespace {

/// Cascade Lake and Zen 4 onwards.
struct Avx512Vnni : WithVnni<Avx512> {};

}  // namespace
}  // namespace moeq::cpu
