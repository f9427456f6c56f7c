#include "tokenmill/image_encoder.h"

#include <mutex>

#include "base/error.h"
#include "engine/segments.h"
#include "engine/validation.h"
#include "ranks/local_rank.h"

namespace tokenmill {

// Each member may use those above it.
struct ImageEncoder::Parts {
  explicit Parts(const EngineConfig& config)
      : device(choose_device(config, device_note)),
        stream(device->make_stream()),
        loaded(load_tower(config, *device, *stream)),
        activations(device->allocate(loaded.tower->activation_bytes(*stream, 0), kPurpose)),
        features(device->allocate(
            std::int64_t{loaded.info.max_tokens} * loaded.info.width * size_of(loaded.dtype),
            kPurpose)) {}

  static constexpr const char* kPurpose = "the vision tower's buffers (lower max_image_tokens)";

  std::string device_note;
  std::unique_ptr<Device> device;
  std::unique_ptr<Stream> stream;
  LoadedTower loaded;
  Buffer activations;
  Buffer features;
  std::mutex turn;
};

ImageEncoder::ImageEncoder(const EngineConfig& config) {
  validate(config);
  parts_ = std::make_unique<Parts>(config);
}

ImageEncoder::~ImageEncoder() = default;

const TowerInfo& ImageEncoder::info() const { return parts_->loaded.info; }

std::vector<float> ImageEncoder::encode(const SegmentContent& image) {
  try {
    require(image.needs_tower(), "it must be given as pixels or patches");
    validate_image(image, info());
  } catch (const InvalidArgument& error) {
    fail("the image: {}", error.what());
  }
  Parts& parts = *parts_;
  const Matrix out{parts.features.data(), parts.loaded.dtype, info().tokens(image.grid),
                   info().width};
  std::vector<std::byte> narrow(out.bytes());
  {
    const std::scoped_lock lock(parts.turn);
    parts.device->bind_thread();
    parts.loaded.tower->run(std::array{TowerInput{&image, out}}, {}, *parts.stream,
                            Arena(parts.activations.data(), parts.activations.bytes()));
    parts.stream->copy(narrow.data(), out.data, out.bytes());
    parts.stream->synchronize();
  }
  std::vector<float> values(out.rows * out.cols);
  widen(narrow.data(), out.dtype, values.data(), std::ssize(values));
  return values;
}

}  // namespace tokenmill
