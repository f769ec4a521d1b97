// The Gram matrix of patches, without forming them.
//
// The block for the kernel's taps u and v is the sum of x(p) x(p + v - u)^T over the pixels p that
// tap u meets. So pixels are sorted into classes by the taps that meet them, each class sums one
// product for each lag v - u, and a block adds up its classes. A 3 x 3 kernel has 13 lags, where
// its patches have 45 blocks. Nothing is subtracted, and any stride or dilation works alike.
#include <algorithm>
#include <map>
#include <vector>

#include "cpu/blocks.h"
#include "cpu/prefetch.h"
#include "cpu/products.h"

namespace cuda_tools::CT_BACKEND {
namespace {

constexpr int kChunk = 96;  // pixels that stay in L1

// The images in float32, padded, with the channels last and filled up with zeros to whole vectors.
struct Pixels {
  int width;
  int64_t pixel, row, image;  // strides
  float* data;

  Pixels(const Context& context, const PatchGramArguments& args)
      : width(round_up(args.channels, kLanes)),
        pixel(spread_stride(args.channels)),
        row(pixel * args.columns.padded()),
        image(row * args.rows.padded()),
        data(reinterpret_cast<float*>(context.allocate(args.count * image * sizeof(float)))) {
    for_runs(context, args.count, 0, [&](int64_t first, int64_t last, char*) CT_FLATTEN {
      with_dtype(args.dtype, [&](auto tag) {
        for (int64_t n = first; n < last; ++n) read<decltype(tag)>(args, n);
      });
    });
  }

  template <class T>
  CT_INLINE void read(const PatchGramArguments args, int64_t n) const {
    const int channels = args.channels, columns = args.columns.length;
    const int64_t area = int64_t{args.rows.length} * columns;
    if (args.rows.padded() * int64_t{args.columns.padded()} > area) {
      memset(data + n * image, 0, image * sizeof(float));
    }
    for (int h = 0; h < args.rows.length; ++h) {
      float* const target =
          data + n * image + (h + args.rows.before) * row + args.columns.before * pixel;
      const T* source = static_cast<const T*>(args.images) + n * area * channels;
      source += int64_t{h} * columns * (args.channels_last ? channels : 1);
      for (int64_t x = 0; args.channels_last && x < columns; ++x) {
        for_vectors(0, channels, [&](int c, auto count) {
          store(target + x * pixel + c, load(source + x * channels + c, count) * args.scale);
        });
      }
      for (int c = 0; !args.channels_last && c < channels; c += kLanes) {
        for_vectors(0, columns, [&](int x, auto count) {
          Floats square[kLanes];
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            square[i] = c + i < channels ? load(source + (c + i) * area + x, count) : Floats{};
          }
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            if (i < count) store(target + (x + i) * pixel + c, square[i] * args.scale);
          }
        });
      }
    }
  }
};

// Maps each set of taps to the padded coordinates that exactly those meet.
std::map<uint64_t, std::vector<int>> classes_along(const PatchAxis& axis) {
  std::map<uint64_t, std::vector<int>> classes;
  for (int p = axis.before; p < axis.before + axis.length; ++p) {
    uint64_t taps = 0;
    for (int tap = 0; tap < axis.taps; ++tap) {
      const int start = p - tap * axis.dilation;
      if (start >= 0 && start % axis.stride == 0 && start / axis.stride < axis.outputs()) {
        taps |= uint64_t{1} << tap;
      }
    }
    if (taps) classes[taps].push_back(p);
  }
  return classes;
}

struct PixelClass {
  std::vector<int64_t> offsets;  // within an image
  std::vector<int> taps;
  std::vector<int64_t> lags;  // ascending distances backwards, so the first is zero
};

// A class's pixels in some images. Its sums are a matrix [channel][lag][channel].
struct Segment {
  const PixelClass* pixels;
  int64_t first_image, images, sums, sums_stride;
};

class PatchGram {
 public:
  PatchGram(const Context& context, const PatchGramArguments& args)
      : context_(context),
        args_(args),
        pixels_(context, args),
        taps_(args.rows.taps * args.columns.taps),
        height_(round_up(args.channels, kTileRows)) {
    for (const auto& [row_taps, rows] : classes_along(args.rows)) {
      for (const auto& [column_taps, columns] : classes_along(args.columns)) {
        add_class(row_taps, rows, column_taps, columns);
      }
    }
  }

  void run() {
    cut_into_segments();
    std::vector<std::pair<const Segment*, int>> panels;
    for (const Segment& segment : segments_) {
      for (int column = 0; column < segment.sums_stride; column += kTileVectors * kLanes) {
        panels.emplace_back(&segment, column);
      }
    }
#pragma omp parallel for num_threads(context_.threads) schedule(dynamic) if (panels.size() > 1)
    for (size_t i = 0; i < panels.size(); ++i) {
      const auto [segment, column] = panels[i];
      const int64_t vectors = (segment->sums_stride - column) / kLanes;
      (this->*(vectors == 1   ? &PatchGram::sum_panel<1>
               : vectors == 2 ? &PatchGram::sum_panel<2>
                              : &PatchGram::sum_panel<kTileVectors>))(*segment, column);
    }
    assemble();
  }

 private:
  int64_t lag(int tap, int earlier) const {
    const auto offset = [&](int t) {
      return t / args_.columns.taps * args_.rows.dilation * pixels_.row +
             t % args_.columns.taps * args_.columns.dilation * pixels_.pixel;
    };
    return offset(tap) - offset(earlier);
  }

  void add_class(uint64_t row_taps, const std::vector<int>& rows, uint64_t column_taps,
                 const std::vector<int>& columns) {
    PixelClass& added = classes_.emplace_back();
    for (int h : rows) {
      for (int x : columns) added.offsets.push_back(h * pixels_.row + x * pixels_.pixel);
    }
    for (int tap = 0; tap < taps_; ++tap) {
      if (!(row_taps >> tap / args_.columns.taps & column_taps >> tap % args_.columns.taps & 1))
        continue;
      added.taps.push_back(tap);
      for (int earlier = 0; earlier <= tap; ++earlier) added.lags.push_back(lag(tap, earlier));
    }
    std::sort(added.lags.begin(), added.lags.end());
    added.lags.erase(std::unique(added.lags.begin(), added.lags.end()), added.lags.end());
  }

  // Few channels give few panels, so then the images are shared out too.
  void cut_into_segments() {
    constexpr int64_t kLeastPixels = 4096, kMostSums = 1 << 18;
    int64_t length = 0;
    for (const PixelClass& each : classes_) {
      const int64_t stride = each.lags.size() * pixels_.width, pixels = each.offsets.size();
      const int64_t wanted =
          lesser(args_.count * pixels / kLeastPixels, kMostSums / (stride * height_));
      const int64_t images = divide_up(args_.count, greater<int64_t>(wanted, 1));
      for (int64_t first = 0; first < args_.count; first += images, length += stride * height_) {
        segments_.push_back({&each, first, lesser(images, args_.count - first), length, stride});
      }
    }
    sums_ = reinterpret_cast<float*>(context_.allocate(length * sizeof(float)));
  }

  template <int kVectors>
  CT_FLATTEN void sum_panel(const Segment& segment, int column) const {
    const PixelClass& each = *segment.pixels;
    const int width = pixels_.width;
    int64_t right[kVectors];
    for (int v = 0, j = column; v < kVectors; ++v, j += kLanes)
      right[v] = j % width - each.lags[j / width];
    // The block of lag zero is symmetric.
    const int top = column + kVectors * kLanes <= width ? column : 0;
    const int64_t per_image = each.offsets.size(), total = segment.images * per_image;
    const float* image = pixels_.data + segment.first_image * pixels_.image;
    for (int64_t done = 0, within = 0; done < total; done += kChunk) {
      const float* chunk[kChunk];
      const int count = lesser<int64_t>(kChunk, total - done);
      for (int p = 0; p < count; ++p) {
        chunk[p] = image + each.offsets[within];
        if (++within == per_image) within = 0, image += pixels_.image;
      }
      for (int row = top; row < height_; row += kTileRows) {
        sum_tile(chunk, count, row, right,
                 sums_ + segment.sums + row * segment.sums_stride + column, segment.sums_stride,
                 done > 0);
      }
    }
  }

  template <int kVectors>
  static CT_INLINE void sum_tile(const float* const* pixels, int count, int64_t row,
                                 const int64_t (&right)[kVectors], float* sums, int64_t stride,
                                 bool adds) {
    ProductTile<kVectors> tile;
    for (int p = 0; p < count; ++p) {
      const float* const pixel = pixels[p];
      prefetch_line(reinterpret_cast<uintptr_t>(pixel + row) + 64);
      tile.add([&](int r) { return pixel[row + r]; },
               [&](int v) { return load(pixel + right[v]); });
    }
    tile.for_each([&](Floats sum, int r, int v) {
      float* const target = sums + r * stride + v * kLanes;
      store(target, adds ? load(target) + sum : sum);
    });
  }

  void assemble() const {
    // For each pair of taps, where in the sums its terms start, and their row strides.
    std::vector<std::vector<std::pair<int64_t, int64_t>>> terms(triangle(taps_));
    for (const Segment& segment : segments_) {
      const std::vector<int64_t>& lags = segment.pixels->lags;
      for (int tap : segment.pixels->taps) {
        for (int earlier = 0; earlier <= tap; ++earlier) {
          const auto which =
              std::lower_bound(lags.begin(), lags.end(), lag(tap, earlier)) - lags.begin();
          terms[triangle(tap) + earlier].emplace_back(segment.sums + which * pixels_.width,
                                                      segment.sums_stride);
        }
      }
    }
    for_runs(context_, args_.channels, 0, [&](int64_t first, int64_t last, char*) CT_FLATTEN {
      for (int64_t channel = first; channel < last; ++channel) {
        for (int tap = 0; tap < taps_; ++tap) {
          for (int earlier = 0; earlier <= tap; ++earlier) {
            add_row(terms[triangle(tap) + earlier], channel, tap, earlier);
          }
        }
      }
    });
  }

  CT_INLINE void add_row(const std::vector<std::pair<int64_t, int64_t>>& terms, int64_t channel,
                         int tap, int earlier) const {
    const int64_t taps = taps_, i = channel * taps + tap;
    float* const out = args_.out;
    for_vectors(0, tap == earlier ? channel + 1 : args_.channels, [&](int other, auto count) {
      Floats sum{};
      for (const auto& [start, stride] : terms)
        sum += load(sums_ + start + channel * stride + other);
      sum *= args_.weight;
      if (taps == 1) {
        return store(out + triangle(i) + other, load(out + triangle(i) + other, count) + sum,
                     count);
      }
      for (int64_t lane = 0, j = other * taps + earlier; lane < count; ++lane, j += taps) {
        out[triangle(greater(i, j)) + lesser(i, j)] += sum[lane];
      }
    });
  }

  const Context& context_;
  const PatchGramArguments& args_;
  const Pixels pixels_;
  const int taps_, height_;
  std::vector<PixelClass> classes_;
  std::vector<Segment> segments_;
  float* sums_ = nullptr;
};

}  // namespace

void patch_gram(const Context& context, const PatchGramArguments& args) {
  PatchGram(context, args).run();
}

}  // namespace cuda_tools::CT_BACKEND
