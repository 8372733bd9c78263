#pragma once

#include <span>
#include <vector>

#include "cuda/gpu.hpp"
#include "cuda/uploader.hpp"

namespace moeq::cuda {

/// How a bank's experts lie on the GPU, and how they get there.
///
/// An expert travels as the CPU packed it, followed by its side tables, and a kernel makes tiles of it. So one copy on
/// the host serves the CPU's kernels and streaming, and every layout of a checkpoint is read in one place.
class BankLayout {
  public:
    /// Of a bank that the CPU has packed. The current device gets the tables.
    explicit BankLayout(const Bank& packed);

    Format format;
    const FormatInfo* kernels;
    Shape shape;
    TileShape tile;

    /// One expert, on its way and in its place. Both are multiples of 16.
    int64_t sent_bytes() const { return packed_bytes_ + side_bytes_; }
    int64_t place_bytes() const { return round_up(tiles_bytes_ + side_bytes_, 256); }
    const SideTable& side() const { return side_; }
    BankView view(const uint8_t* data, int64_t place_bytes) const;
    const float* expert_scales() const { return reinterpret_cast<const float*>(expert_scales_.get()); }

    /// Some of an expert on the host, and where it goes among the bytes that are sent.
    struct Piece {
        std::span<const uint8_t> bytes;
        int64_t offset;
    };
    static std::vector<Piece> pieces(const Bank& packed, int64_t expert);
    /// Through an Uploader or a Link.
    static void send(auto& sender, const Bank& packed, int64_t expert, uint8_t* to) {
        for (const auto& [bytes, offset] : pieces(packed, expert))
            sender.send(to + offset, bytes.data(), std::ssize(bytes));
    }
    /// For experts that have been sent, each so many bytes after the last.
    void retile(const Gpu& gpu, const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride, int64_t count,
                runtime::Stream stream) const;
    /// The CPU's panels, from an expert's place.
    std::vector<uint8_t> download(const uint8_t* place) const;

  private:
    int64_t panels_;
    int64_t tiles_per_panel_;
    int64_t tiles_bytes_;
    int64_t packed_panel_bytes_;
    int64_t packed_bytes_;
    int64_t side_bytes_ = 0;
    SideTable side_ = {};
    runtime::Memory sources_;
    runtime::Memory expert_scales_;
};

/// A bank on the host, and where its experts go within each place.
struct Part {
    const BankLayout& layout;
    const Bank& packed;
    int64_t offset;
};

struct Move {
    int64_t expert;
    int64_t place;
};

/// Copies experts to their places, and waits.
void load_experts(const Gpu& gpu, Uploader& uploader, std::span<const Part> parts, std::span<const Move> moves,
                  uint8_t* places, int64_t place_bytes);

/// A bank with all its experts on the GPU.
class Resident final : public gpu::Resident {
  public:
    Resident(std::shared_ptr<gpu::Device> device, Gpu& gpu, Uploader& uploader, const Bank& packed);

    gpu::Device& device() const override { return *device_; }
    int64_t bytes() const override { return layout_.shape.experts * layout_.place_bytes(); }
    std::vector<uint8_t> download(int64_t expert) const override;
    void dequantize(int64_t expert, const Matrix& out, void* stream) const override;

    int gpu_index() const { return gpu_.index; }
    const BankLayout& layout() const { return layout_; }
    BankView view(int64_t first = 0) const {
        return layout_.view(memory_.get() + first * layout_.place_bytes(), layout_.place_bytes());
    }

  private:
    std::shared_ptr<gpu::Device> device_;
    Gpu& gpu_;
    BankLayout layout_;
    runtime::Memory memory_;
};

}  // namespace moeq::cuda
