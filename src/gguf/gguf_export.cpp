// ggml writes the header and converts the numbers. Tensors follow a few rows at a time, so memory stays
// small.
#include "gguf/gguf_export.h"

#include <ggml-cpp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/numbers.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "formats/model_folder.h"
#include "gguf/parts.h"

namespace braise {
namespace {

constexpr int64_t kValuesAtOnce = 1 << 22;
constexpr float kLargestHalf = 65504;

struct Encoding {
  ggml_type type;
  uint32_t file_type;  // llama.cpp's number for a file that is mostly of it.
};

Encoding encoding_named(const std::string& name) {
  if (name == "bf16") return {GGML_TYPE_BF16, 32};
  if (name == "q8_0") return {GGML_TYPE_Q8_0, 7};
  return name == "f16" ? Encoding{GGML_TYPE_F16, 1} : Encoding{GGML_TYPE_F32, 0};
}

// A vector counts as one column.
int64_t columns_of(const TensorInfo& part) {
  return part.shape.size() > 1 ? part.shape[1] : 1;
}

// The last axis first, as ggml has it.
std::vector<int64_t> extents_of(const GgufTensor& tensor) {
  if (tensor.parts.empty()) return {std::ssize(tensor.values)};
  const TensorInfo& first = tensor.parts.front();
  if (tensor.experts > 0) return {columns_of(first), first.shape[0], tensor.experts};
  int64_t rows = 0;
  for (const TensorInfo& part : tensor.parts) rows += part.shape[0];
  return first.shape.size() == 1 ? std::vector{rows} : std::vector{columns_of(first), rows};
}

ggml_type type_for(const GgufTensor& tensor, ggml_type wanted) {
  const std::vector<int64_t> extents = extents_of(tensor);
  if (tensor.stays_fp32 || extents.size() == 1) return GGML_TYPE_F32;
  return extents.front() % ggml_blck_size(wanted) == 0 ? wanted : GGML_TYPE_F16;
}

// Row `row` of `part`, wherever its file keeps that.
void read_row(float* to, const StoredTensor& stored, const TensorInfo& part, int64_t row) {
  const FileLayout& layout = part.file_layout;
  const int64_t own_rows = part.shape[0] / layout.groups;
  const int64_t in_file = row / own_rows * layout.group_rows + layout.first_row + row % own_rows;
  const int64_t columns = columns_of(part);
  const bool transposed = layout.transposed && part.shape.size() > 1;
  const int64_t bytes = stored.dtype == "F32" ? 4 : 2;
  if (bytes == 2 && stored.dtype != "F16" && stored.dtype != "BF16")
    refuse("{} is stored as {}; export the model without --format first", stored.name, stored.dtype);
  std::vector<uint16_t> halves(columns);
  char* const raw = bytes == 4 ? reinterpret_cast<char*>(to) : reinterpret_cast<char*>(halves.data());
  if (transposed) {
    for (int64_t column = 0; column < columns; ++column)
      std::memcpy(raw + column * bytes, stored.bytes.data() + (column * stored.shape[1] + in_file) * bytes,
                  bytes);
  } else {
    std::memcpy(raw, stored.bytes.data() + in_file * columns * bytes, columns * bytes);
  }
  if (bytes == 2)
    ggml_get_type_traits(stored.dtype == "F16" ? GGML_TYPE_F16 : GGML_TYPE_BF16)
        ->to_float(halves.data(), to, columns);
}

int64_t write_values(AtomicFile& file, const std::vector<float>& values, int64_t columns, ggml_type type,
                     const std::string& name) {
  const float limit = type == GGML_TYPE_F16 ? kLargestHalf : std::numeric_limits<float>::max();
  if (!std::ranges::all_of(values, [&](float value) { return std::abs(value) <= limit; }))
    refuse("{} has a value that is not finite in {}; if the weights are sound, use --dtype bf16", name,
           ggml_type_name(type));
  const int64_t rows = std::ssize(values) / columns;
  std::string bytes(rows * ggml_row_size(type, columns), '\0');
  ggml_quantize_chunk(type, values.data(), bytes.data(), 0, rows, columns, nullptr);
  file.write(bytes);
  return std::ssize(bytes);
}

// Returns how many bytes it wrote.
int64_t write_tensor(AtomicFile& file, const GgufTensor& tensor, ggml_type type, const TensorFiles& weights,
                     const Architecture& model) {
  int64_t written = write_values(file, tensor.values, 1, GGML_TYPE_F32, tensor.name);
  for (const TensorInfo& part : tensor.parts) {
    const StoredTensor* stored = find_stored(weights, model, part);
    if (stored == nullptr || stored->shape != part.file_shape())
      refuse("the model's files lack {} in its shape", part.file_name());
    const int64_t columns = columns_of(part);
    const int64_t head = tensor.interleaved_head;
    for (int64_t first = 0, count = divide_up(kValuesAtOnce, columns); first < part.shape[0];
         first += count) {
      std::vector<float> values(std::min(count, part.shape[0] - first) * columns);
      for (int64_t row = first; row < first + std::ssize(values) / columns; ++row)
        read_row(&values[(row - first) * columns], *stored, part,
                 head == 0 ? row : row - row % head + row % head / 2 + row % 2 * head / 2);
      written += write_values(file, values, columns, type, part.file_name());
    }
    weights.release_pages();
  }
  return written;
}

}  // namespace

std::vector<std::string> check_fits_gguf(const Architecture& model, const TextModel& tokenizer) {
  const gguf_context_ptr trial(gguf_init_empty());
  describe_model_for_gguf(trial.get(), model);
  describe_vocabulary(trial.get(), tokenizer, model.vocab);
  if (model.sliding_window == 0 || model.sliding_window >= model.max_positions) return {};
  return {fmt::format(
      "llama.cpp has no sliding window for this family, so the file's context is the window's {} tokens",
      format_count(model.sliding_window))};
}

void write_gguf(const fs::path& file, const GgufRequest& request) {
  const Encoding encoding = encoding_named(request.type);
  const gguf_context_ptr header(gguf_init_empty());
  describe_model_for_gguf(header.get(), request.model);
  gguf_set_val_str(header.get(), "general.name", request.name.c_str());
  gguf_set_val_u32(header.get(), "general.file_type", encoding.file_type);
  gguf_set_val_u32(header.get(), "general.quantization_version", GGML_QNT_VERSION);
  describe_vocabulary(header.get(), request.tokenizer, request.model.vocab);

  const std::vector<GgufTensor> tensors = list_gguf_tensors(request.model);
  const ggml_context_ptr shapes(
      ggml_init({.mem_size = tensors.size() * ggml_tensor_overhead(), .no_alloc = true}));
  for (const GgufTensor& tensor : tensors) {
    const std::vector<int64_t> extents = extents_of(tensor);
    ggml_tensor* const shape = ggml_new_tensor(shapes.get(), type_for(tensor, encoding.type),
                                               static_cast<int>(extents.size()), extents.data());
    gguf_add_tensor(header.get(), ggml_set_name(shape, tensor.name.c_str()));
  }
  std::string bytes(gguf_get_meta_size(header.get()), '\0');
  gguf_get_meta_data(header.get(), bytes.data());

  const TensorFiles weights = TensorFiles::open_model(request.weights);
  const auto alignment = static_cast<int64_t>(gguf_get_alignment(header.get()));
  AtomicFile output(file);
  output.write(bytes);
  for (const GgufTensor& tensor : tensors) {
    show_status("Writing " + tensor.name);
    const int64_t written =
        write_tensor(output, tensor, type_for(tensor, encoding.type), weights, request.model);
    output.write(std::string(round_up(written, alignment) - written, '\0'));
  }
  output.commit();
  clear_status();
}

}  // namespace braise
