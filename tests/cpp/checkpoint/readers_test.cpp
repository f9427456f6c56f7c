#include <sys/stat.h>
#include <unistd.h>

#include "base/format.h"
#include "checkpoint/formats/scheme.h"
#include "checkpoint/transfer.h"
#include "support/bad_input.h"
#include "support/device_test.h"
#include "support/safetensors_writer.h"
#include "support/tiny_model.h"

namespace tokenmill {
namespace {

using Floats = std::vector<float>;

TestTensors two_tensors() {
  return {{"a", {{2, 3}, DType::kBF16, {1, 2, 3, 4, 5, 6}}}, {"b", {{}, DType::kF32, {0.25F}}}};
}

TEST(Json, ReadsFilesAsPeopleAndPythonSaveThem) {
  const Json json = Json::parse(
      "\xEF\xBB\xBF\r\n{\"limit\": [0.0, Infinity],\r\n \"name\": \"NaN \\\" [\", \"n\": "
      "3}\r\n\r\n",
      "x.json");
  EXPECT_EQ(json["n"].integer(0, 9), 3);
  EXPECT_EQ(json["name"].string(), "NaN \" [");
  EXPECT_TRUE(
      refuses("x.json: limit[1] is \"Infinity\"", [&] { json["limit"].items()[1].positive(); }));
  EXPECT_TRUE(refuses("x.json: m.k is missing", [&] { json["m"]["k"].integer(0, 9); }));
}

TEST(Json, RefusesWhatIsMalformedOrOverItsLimits) {
  const auto parsing = [](const std::string& document) {
    return [document] { Json::parse(document, "x.json"); };
  };
  EXPECT_TRUE(refuses("at line 3", parsing("{\n\"a\": 1,\n}")));
  EXPECT_TRUE(refuses("at line 1", parsing("")));
  EXPECT_TRUE(refuses("at line 1", parsing("{\"a\": \"\xFF\"}")));
  EXPECT_TRUE(refuses("JSON object", parsing("[]")));
  EXPECT_TRUE(refuses("nested", parsing(std::string(1 << 20, '['))));
  const TemporaryFolder folder;
  const std::string path = folder.write("large.json", "{}");
  ASSERT_EQ(truncate(path.c_str(), Json::kMaxBytes + 1), 0);
  EXPECT_TRUE(refuses("the limit is 64.00 MiB", [&] { Json::read(path); }));
}

TEST(ModelConfig, AnOverrideInEitherSpellingTakesEffect) {
  const TinyModel old_style(R"({"rope_theta": 5, "rope_scaling": {"type": "linear"}})");
  const ModelConfig renewed(
      old_style.path(),
      R"({"dtype": "float16", "rope_parameters": {"rope_type": "default", "rope_theta": 7}})");
  EXPECT_EQ(renewed["dtype"].string(), "float16");
  EXPECT_EQ(renewed["rope_theta"].positive(), 7);
  EXPECT_EQ(renewed["rope_scaling"]["rope_type"].string(), "default");

  const TinyModel new_style(
      R"({"dtype": "bfloat16", "rope_parameters": {"rope_type": "yarn", "rope_theta": 7}})");
  const ModelConfig aged(new_style.path(), R"({"torch_dtype": "float16", "rope_scaling": null})");
  EXPECT_EQ(aged["dtype"].string(), "float16");
  EXPECT_EQ(aged["rope_theta"].positive(), 7);
  EXPECT_FALSE(aged["rope_scaling"].present());
  EXPECT_EQ(ModelConfig(new_style.path(), R"({"rope_theta": 9})")["rope_theta"].positive(), 9);
  EXPECT_TRUE(
      refuses<InvalidArgument>("config_overrides", [&] { ModelConfig(new_style.path(), "{"); }));
}

TEST(ModelConfig, EndTokensComeFromBothFiles) {
  const TinyModel model(R"({"eos_token_id": 9})");
  const ModelConfig config(model.path(), "");
  EXPECT_EQ(config.end_tokens(100), std::vector<Token>{9});
  model.write("generation_config.json", R"({"eos_token_id": [4, 4, 100]})");
  EXPECT_EQ(config.end_tokens(100), (std::vector<Token>{4, 9}));
}

TEST(Quantization, PatternsChooseTheLayersOfDummyWeights) {
  const TinyModel model(R"({"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8",
      "ignore": ["model.layers.1*", "re:(?!.*layers.3).*\\.o_proj$", "gate",
                 "model.language_model.layers.2"]}})");
  const QuantizationScheme scheme = read_quantization(ModelConfig(model.path(), ""));
  for (const char* module : {"0.mlp.gate_proj", "20.mlp.up_proj", "3.self_attn.o_proj"}) {
    EXPECT_TRUE(scheme.declared_format(text("model.layers.{}", module)).quantised()) << module;
  }
  for (const char* module : {"2.mlp.up_proj", "1.mlp.up_proj", "0.self_attn.o_proj", "0.gate"}) {
    EXPECT_FALSE(scheme.declared_format(text("model.layers.{}", module)).quantised()) << module;
  }
}

TEST(Regex, MatchesAsInPythonInBoundedTimeOrIsRefused) {
  const auto matches = [](const std::string& pattern) {
    return Regex(pattern, Json::parse("{}", "it")).matches("model.layers.21.mlp.experts.7.up_proj");
  };
  for (const char* pattern : {".*up.+?proj", R"(model\.(?!visual).*\d{2})", R"(((.*)*)*x|model)"}) {
    EXPECT_TRUE(matches(pattern)) << pattern;
  }
  for (const char* pattern : {"layers", ".*up_.+?proj", ".*+proj", "((.+)+)+z|(.*)*x$"}) {
    EXPECT_FALSE(matches(pattern)) << pattern;
  }
  const std::string deep = std::string(100'000, '(') + std::string(100'000, ')');
  for (const char* pattern : {"(", "m{,2}", "(ab){999}", "((?=.).*)*\\d$", deep.c_str()}) {
    EXPECT_TRUE(refuses("regular expression", [&] { matches(pattern); }));
  }
}

TEST(Safetensors, ReadsTypesShapesAndValues) {
  const TemporaryFolder folder;
  folder.write("model.safetensors", safetensors_bytes(two_tensors()));
  const TensorIndex tensors = read_checkpoint(folder.path());
  EXPECT_EQ(tensors.size(), 2);
  EXPECT_EQ(tensors.at("a").shape, (Shape{2, 3}));
  EXPECT_EQ(tensors.at("a").read_floats(), (Floats{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(tensors.at("b").read_floats(), Floats{0.25F});
}

TEST(Safetensors, NamesWhatIsWrongWithAFile) {
  const TemporaryFolder folder;
  const auto reading = [&](const std::string& bytes) {
    return [path = folder.write("model.safetensors", bytes)] { read_safetensors(path); };
  };
  const std::string whole = safetensors_bytes(two_tensors());
  for (std::size_t size = 0; size < whole.size(); ++size) {
    ASSERT_TRUE(refuses("truncated", reading(whole.substr(0, size)))) << size;
  }
  EXPECT_TRUE(refuses("damaged", reading(whole + "x")));
  EXPECT_TRUE(refuses("git lfs pull", reading("version 1\noid sha256:00\nsize 5\n")));
  EXPECT_TRUE(refuses("not a safetensors file", reading("<!DOCTYPE html>")));
  const auto second = [](const char* shape, const char* offsets) {
    return safetensors_bytes(text(R"({{"a": {{"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}},
        "b": {{"dtype": "U8", "shape": {}, "data_offsets": {}}}}})",
                                  shape, offsets),
                             "12345678");
  };
  EXPECT_TRUE(refuses("overlap", reading(second("[6]", "[2, 8]"))));
  EXPECT_TRUE(refuses("gap", reading(second("[2]", "[6, 8]"))));
  EXPECT_TRUE(refuses("need 5 bytes", reading(second("[5]", "[4, 8]"))));
  EXPECT_TRUE(refuses("too large", reading(second("[4294967296, 4294967296]", "[4, 4]"))));
  EXPECT_TRUE(refuses("b.shape[0] is -4", reading(second("[-4]", "[4, 8]"))));

  const std::string pipe = folder.path() + "/pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_TRUE(refuses("not a regular file", [&] { read_safetensors(pipe); }));
}

TEST(Safetensors, ShardsMayBeLinksButTheirNamesStayInTheFolder) {
  const TemporaryFolder blobs;
  const TemporaryFolder folder;
  EXPECT_TRUE(refuses("neither model.safetensors", [&] { read_checkpoint(folder.path()); }));
  const std::string blob = blobs.write("blob", safetensors_bytes(two_tensors()));
  ASSERT_EQ(symlink(blob.c_str(), (folder.path() + "/one").c_str()), 0);
  folder.write("two", safetensors_bytes({{"a", {{1}, DType::kF16, {7}}}}));
  const auto with_b_in = [&](const std::string& file) {
    folder.write("model.safetensors.index.json",
                 text(R"({{"weight_map": {{"a": "two", "b": "{}"}}}})", file));
    return read_checkpoint(folder.path());
  };
  EXPECT_EQ(with_b_in("one").at("a").read_floats(), Floats{7});
  EXPECT_EQ(with_b_in("one").at("b").read_floats(), Floats{0.25F});
  EXPECT_TRUE(refuses("no such tensor", [&] { with_b_in("two"); }));
  EXPECT_TRUE(refuses("cannot open", [&] { with_b_in("three"); }));
  const std::string sibling = ".." + blob.substr(blobs.path().rfind('/'));
  for (const std::string& name : {blob, sibling, "./" + sibling, std::string("one\\u0000")}) {
    EXPECT_TRUE(refuses("inside the model's folder", [&] { with_b_in(name); })) << name;
  }
}

TEST(Safetensors, FuzzedFilesAreRefusedOrReadable) {
  const TemporaryFolder folder;
  const std::string whole = safetensors_bytes(two_tensors());
  const std::size_t data = whole.rfind('}') + 1;
  std::mt19937 random(1);
  int accepted = 0;
  int refused = 0;
  for (int round = 0; round < 1500; ++round) {
    const std::string bytes =
        round % 4 == 0 ? mutated(whole, data, random)
                       : safetensors_bytes(mutated(whole.substr(8, data - 8), data, random),
                                           whole.substr(data));
    try {
      for (const auto& [name, tensor] : read_safetensors(folder.write("fuzzed", bytes))) {
        ASSERT_LE(tensor.offset + tensor.bytes, std::ssize(bytes));
        std::size_t count = 1;
        for (const std::int64_t size : tensor.shape) count *= size;
        ASSERT_EQ(tensor.read_floats().size(), count);
      }
      ++accepted;
    } catch (const CheckpointError&) {
      ++refused;
    }
  }
  EXPECT_GT(accepted, 10);
  EXPECT_GT(refused, 1000);
}

class TransferTest : public DeviceTest {
 protected:
  static constexpr std::int64_t kRows = 300;
  static constexpr std::int64_t kCols = 272;

  Transfer whole(DType stored, const Operand& out) {
    return {store(stored), Slice::whole(kRows), Slice::whole(kCols), out};
  }
  const StoredTensor* store(DType dtype) {
    values_ = random_values(kRows * kCols, 1, 1, DType::kFp8);
    path_ = folder_.write("w", safetensors_bytes({{"w", {{kRows, kCols}, dtype, values_}}}));
    tensors_ = read_safetensors(path_);
    return &tensors_.at("w");
  }
  // With buffers this small, every reader takes several pieces. It then sends the same from the
  // device's own memory, as an update does, which must give the same and read nothing.
  void send(Transfer transfer) {
    run_transfers({transfer}, device(), stream(), 3000);
    const Matrix& out = transfer.out.values;
    const Floats from_file = download(out);
    stream().fill(out.data, 0xff, out.bytes());
    StoredTensor resident = *transfer.tensor;
    const std::string bytes = resident.file->read(0, resident.file->size());
    resident.file = std::make_shared<File>(
        "w", std::ssize(bytes), [](void*, std::int64_t, std::int64_t) { ADD_FAILURE(); },
        upload(std::vector(bytes.begin(), bytes.end())));
    transfer.tensor = &resident;
    run_transfers({transfer}, device(), stream(), 3000);
    EXPECT_EQ(download(out), from_file);
  }

  TemporaryFolder folder_;
  std::string path_;
  Floats values_;
  TensorIndex tensors_;
};
TM_TEST_ON_EACH_DEVICE(TransferTest);

TEST_P(TransferTest, CopiesConvertsOrTransposesARectangleInPieces) {
  for (const DType stored : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const bool transposed : {false, true}) {
      Slice rows{7, 201, kRows};
      Slice cols{24, 104, kCols};
      if (transposed) std::swap(rows, cols);
      const Matrix out = poisoned(rows.count, cols.count, DType::kBF16);
      send({.tensor = store(stored),
            .rows = rows,
            .cols = cols,
            .out = {out},
            .transposed = transposed});
      Floats expected;
      for (auto row = rows.first; row < rows.first + rows.count; ++row) {
        for (auto col = cols.first; col < cols.first + cols.count; ++col) {
          expected.push_back(values_[transposed ? col * kCols + row : row * kCols + col]);
        }
      }
      EXPECT_EQ(download(out), expected) << name_of(stored) << ", transposed " << transposed;
    }
  }
}

// Transposed, the tensor is read as two matrices, and the rectangle is in the second.
TEST_P(TransferTest, TakesEveryOtherRowOfAStackedMatrix) {
  static_assert(kRows % 2 == 0);
  for (const bool transposed : {false, true}) {
    const Slice rows = transposed ? Slice{kCols + 3, 60, 2 * kCols} : Slice{3, 110, kRows};
    const Slice cols{8, 104, transposed ? kRows / 2 : kCols};
    const Matrix out = poisoned(rows.count, cols.count, DType::kBF16);
    send({.tensor = store(DType::kBF16),
          .rows = rows,
          .cols = cols,
          .out = {out},
          .transposed = transposed,
          .stacked = 2,
          .row_step = 2});
    Floats expected;
    for (auto row = 3; row < 3 + 2 * rows.count; row += 2) {
      for (auto col = cols.first; col < cols.first + cols.count; ++col) {
        expected.push_back(
            values_[transposed ? (kRows / 2 + col) * kCols + row : row * kCols + col]);
      }
    }
    EXPECT_EQ(download(out), expected) << "transposed " << transposed;
  }
}

TEST_P(TransferTest, EachPieceOfFp8IsDequantisedByItsOwnScales) {
  for (const Scaling scaling : {Scaling::kTensor, Scaling::kRow, Scaling::kBlock}) {
    Floats scales(scale_count(scaling, kRows, kCols));
    for (std::size_t i = 0; i < scales.size(); ++i) scales[i] = static_cast<float>(2 + i % 13);
    const Matrix out = poisoned(kRows, kCols, DType::kBF16);
    Transfer transfer = whole(DType::kFp8, {out});
    transfer.scaling = scaling;
    transfer.scales = upload(scales);
    send(transfer);
    for (std::int64_t i = 0; i < kRows * kCols; ++i) {
      values_[i] *= scales[scale_index({out, scaling}, i / kCols, i % kCols)];
    }
    EXPECT_EQ(download(out), values_);
  }
}

TEST_P(TransferTest, EachPieceWritesTheScalesOfItsRows) {
  const Operand out{poisoned(kRows, kCols, DType::kFp8), Scaling::kRow,
                    static_cast<float*>(poisoned(kRows * 4))};
  send(whole(DType::kBF16, out));
  const Floats scales = download(out.scales, kRows);
  Floats dequantised = download(out.values);
  for (std::int64_t i = 0; i < kRows * kCols; ++i) dequantised[i] *= scales[i / kCols];
  EXPECT_LT(relative_error(dequantised, values_), 0.04);  // three bits of mantissa
}

TEST_P(TransferTest, AFileThatShrinksWhileItIsReadIsAnError) {
  const Transfer transfer = whole(DType::kBF16, {poisoned(kRows, kCols, DType::kBF16)});
  ASSERT_EQ(truncate(path_.c_str(), 50000), 0);
  EXPECT_TRUE(refuses("truncated", [&] { send(transfer); }));
}

}  // namespace
}  // namespace tokenmill
