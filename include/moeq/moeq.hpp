#pragma once

// The whole C++ API.
#include "moeq/activation.hpp"
#include "moeq/checkpoint.hpp"
#include "moeq/context.hpp"
#include "moeq/error.hpp"
#include "moeq/experts.hpp"
#include "moeq/format.hpp"
#include "moeq/layer.hpp"
#include "moeq/linear.hpp"
#include "moeq/matrix.hpp"
#include "moeq/memory.hpp"
#include "moeq/options.hpp"
#include "moeq/pending.hpp"
#include "moeq/quantize.hpp"
#include "moeq/router.hpp"
#include "moeq/weights.hpp"
