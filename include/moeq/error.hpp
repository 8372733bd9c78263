#pragma once

#include <stdexcept>
#include <string>

#include "moeq/export.h"

namespace moeq {

/// The values are those of `moeq_status` in the C API.
enum class Status {
    invalid_argument = 1,
    bad_file = 2,       ///< The file was read, and is damaged or of another kind.
    io = 3,             ///< The file could not be opened or mapped.
    unsupported = 4,    ///< A valid request that this build or machine cannot serve.
    out_of_memory = 5,  ///< The message gives the size.
};

/// What moeq throws. The message names the argument, tensor or file at fault.
class MOEQ_API Error : public std::runtime_error {
  public:
    Error(Status status, const std::string& message, int system_error = 0)
        : std::runtime_error(message), status_(status), system_error_(system_error) {}

    Status status() const noexcept { return status_; }
    /// The `errno` behind `Status::io`, otherwise 0.
    int system_error() const noexcept { return system_error_; }

  private:
    Status status_;
    int system_error_;
};

}  // namespace moeq
