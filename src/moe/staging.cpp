#include "moe/staging.hpp"

#include <algorithm>

#include "moe/arguments.hpp"

namespace moeq {
namespace {

bool is_empty(const ConstMatrix& matrix) { return matrix.rows == 0 || matrix.cols == 0; }

}  // namespace

Staging::Staging(const gpu::Device* device, const CallOptions& call) : device_(device), stream_(call.stream) {
    require(device != nullptr || call.stream == nullptr, "stream is set, and only CUDA has streams");
    if (device != nullptr) uninterrupted_.emplace(nullptr);
}

bool Staging::on_host(const char* name, const ConstMatrix& matrix) const {
    return device_ == nullptr || is_empty(matrix) || !device_->holds(name, matrix);
}

Matrix Staging::borrow_like(const ConstMatrix& matrix) {
    borrowed_.push_back(device_->borrow(matrix.rows * matrix.cols * size_of(matrix.dtype), stream_));
    return {borrowed_.back().get(), matrix.dtype, matrix.rows, matrix.cols};
}

ConstMatrix Staging::input(const char* name, const ConstMatrix& matrix, std::span<const Matrix> written) {
    if (device_ == nullptr || is_empty(matrix)) return matrix;
    const bool from_host = on_host(name, matrix);
    if (!from_host && std::ranges::none_of(written, [&](const Matrix& out) { return overlap(out, matrix); }))
        return matrix;
    waits_ |= from_host;
    const Matrix copy = borrow_like(matrix);
    device_->copy(copy, matrix, stream_);
    return copy;
}

Matrix Staging::output(const char* name, const Matrix& matrix) {
    if (device_ == nullptr || is_empty(matrix) || !on_host(name, matrix)) return matrix;
    waits_ = true;
    return results_.emplace_back(matrix, borrow_like(matrix)).second;
}

void Staging::finish() {
    for (const auto& [on_host, on_gpu] : results_) device_->copy(on_host, on_gpu, stream_);
    if (waits_) device_->wait(stream_);
}

}  // namespace moeq
