// The names and layouts here are those of torch 2.14, 2.15 and 2.16, from ATen/native/cuda. selftest.py depends on
// them, and STANDIN_TRACE=1 shows the names that another torch uses.
//
// In a mangled name, "I" opens a list of template arguments, in which "l" is int64_t. So "MaxNanFunctorIl" is
// MaxNanFunctor<int64_t>.

#include "torch_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "cuda_memory.h"
#include "hardware.h"

constexpr int MAX_WRITTEN_ELEMENTS = 1 << 22;  // Larger tensors are left unwritten, so that they take no memory.

// The rest of the kernel's name, after a part that it is known to have.
static const char* name_after(const KernelLaunch& launch, std::string_view part) {
  return launch.name.data() + launch.name.find(part) + part.size();
}

// ---- Element-wise kernels (CUDALoops.cuh). They take (int count, Functor functor, std::array<char*, N> tensors).

constexpr int COUNT_ARGUMENT = 0;
constexpr int FUNCTOR_ARGUMENT = 1;
constexpr int TENSORS_ARGUMENT = 2;

template <class Output>
struct BinaryTensors {
  Output* output;
  const int64_t* left;
  const int64_t* right;
};

struct UnaryTensors {
  int64_t* output;
  const int64_t* input;
};

// The size of a type, from the letter that begins its mangled name.
static size_t mangled_type_bytes(char letter) {
  switch (letter) {
    case 'b':  // bool
    case 'a':  // int8_t
    case 'h':  // uint8_t
      return 1;
    case 'i':  // int32_t
    case 'f':  // float
      return 4;
    case 'l':  // int64_t
    case 'd':  // double
      return 8;
    default:  // int16_t, c10::Half and c10::BFloat16
      return 2;
  }
}

// Tensor.fill_, and so torch.zeros and torch.ones. The functor is the value.
static Effect fill_effect(const KernelLaunch& launch) {
  int count = launch.argument<int>(COUNT_ARGUMENT);
  if (count > MAX_WRITTEN_ELEMENTS) {
    return {};
  }
  size_t element_bytes = mangled_type_bytes(*name_after(launch, "FillFunctorI"));
  std::string value(&launch.argument<char>(FUNCTOR_ARGUMENT), element_bytes);
  char* output = launch.argument<char*>(TENSORS_ARGUMENT);
  return [=] {
    for (int index = 0; index < count; index++) {
      memcpy(output + index * element_bytes, value.data(), element_bytes);
    }
  };
}

// OpType in CompareKernels.cu.
enum class Comparison { greater_or_equal, greater, less_or_equal, less };

static bool comparison_holds(Comparison comparison, int64_t left, int64_t right) {
  switch (comparison) {
    case Comparison::greater_or_equal:
      return left >= right;
    case Comparison::greater:
      return left > right;
    case Comparison::less_or_equal:
      return left <= right;
    default:
      return left < right;
  }
}

// For Python's max() over the sizes, in gather_object, and in torch 2.14's all_gather_object.
static Effect compare_effect(const KernelLaunch& launch) {
  int count = launch.argument<int>(COUNT_ARGUMENT);
  auto comparison = launch.argument<Comparison>(FUNCTOR_ARGUMENT);
  auto tensors = launch.argument<BinaryTensors<bool>>(TENSORS_ARGUMENT);
  return [=] {
    for (int index = 0; index < count; index++) {
      tensors.output[index] = comparison_holds(comparison, tensors.left[index], tensors.right[index]);
    }
  };
}

// For the offsets in broadcast_object_list.
static Effect add_tensors_effect(const KernelLaunch& launch) {
  int count = launch.argument<int>(COUNT_ARGUMENT);
  auto alpha = launch.argument<int64_t>(FUNCTOR_ARGUMENT);
  auto tensors = launch.argument<BinaryTensors<int64_t>>(TENSORS_ARGUMENT);
  return [=] {
    for (int index = 0; index < count; index++) {
      tensors.output[index] = tensors.left[index] + alpha * tensors.right[index];
    }
  };
}

struct AddNumberFunctor {
  int64_t number;
  int64_t alpha;
};

// For the first of those offsets, which is added to a Python int.
static Effect add_number_effect(const KernelLaunch& launch) {
  int count = launch.argument<int>(COUNT_ARGUMENT);
  auto functor = launch.argument<AddNumberFunctor>(FUNCTOR_ARGUMENT);
  auto tensors = launch.argument<UnaryTensors>(TENSORS_ARGUMENT);
  return [=] {
    for (int index = 0; index < count; index++) {
      tensors.output[index] = tensors.input[index] + functor.alpha * functor.number;
    }
  };
}

// Only for contiguous tensors. Others go through a kernel with other arguments.
static Effect elementwise_effect(const KernelLaunch& launch) {
  if (launch.name_has("FillFunctorI")) {
    return fill_effect(launch);
  }
  bool has_two_inputs = launch.name_has("arrayIPcLm3");  // std::array<char*, 3>
  if (launch.name_has("CompareFunctorIl") && has_two_inputs) {
    return compare_effect(launch);
  }
  if (launch.name_has("CUDAFunctor_addIl")) {
    return add_tensors_effect(launch);
  }
  if (launch.name_has("CUDAFunctorOnSelf_addIl")) {
    return add_number_effect(launch);
  }
  return {};
}

// ---- Reductions (Reduce.cuh). They take one ReduceOp.

// The start of a ReduceOp over int64_t.
struct ReduceOp {
  char before_counts[20];
  int input_count;   // config.num_inputs
  int output_count;  // config.num_outputs
  char before_pointers[964];
  const int64_t* input;  // src
  int64_t* output;       // dst[0]
};

static Effect reduction_effect(const KernelLaunch& launch) {
  bool is_sum = launch.name_has("sum_functorIlll");  // For the total size in broadcast_object_list.
  bool is_max = launch.name_has("MaxNanFunctorIl");  // For the largest size in all_gather_object, since torch 2.15.
  if (!is_sum && !is_max) {
    return {};
  }
  const ReduceOp& op = launch.argument<ReduceOp>(0);
  if (op.output_count != 1 || !is_device_memory(op.input) || !is_device_memory(op.output)) {
    return {};
  }
  const int64_t* begin = op.input;
  const int64_t* end = op.input + op.input_count;
  int64_t* output = op.output;
  if (is_sum) {
    return [=] { *output = std::accumulate(begin, end, int64_t{0}); };
  }
  return [=] { *output = *std::max_element(begin, end); };
}

// ---- torch.cat (Shape.cu). It takes (T* output, CatArrInputTensorMetadata inputs, ...), and a grid row an input.

constexpr int CAT_BATCH_SIZE = 128;

// The start of CatArrInputTensorMetadata.
struct CatInputs {
  const char* data[CAT_BATCH_SIZE];
  unsigned output_offset[CAT_BATCH_SIZE];
  unsigned dimension_size[CAT_BATCH_SIZE];
  unsigned element_count[CAT_BATCH_SIZE];
};

static bool is_cat_of_vectors(const KernelLaunch& launch) {
  return launch.name_has("CatArrayBatchedCopy") && launch.name_has("_contigI") && launch.name_has("OpaqueTypeILj") &&
         launch.name_has("jLi1ELi128E");  // <unsigned, 1 dimension, batches of 128>
}

// For joining the sizes and the pickles in broadcast_object_list.
static Effect cat_effect(const KernelLaunch& launch) {
  size_t element_bytes = atoi(name_after(launch, "OpaqueTypeILj"));
  unsigned input_count = launch.grid.y;
  char* output = launch.argument<char*>(0);
  CatInputs inputs = launch.argument<CatInputs>(1);
  return [=] {
    for (unsigned index = 0; index < input_count; index++) {
      if (inputs.element_count[index] <= MAX_WRITTEN_ELEMENTS) {
        char* destination = output + inputs.output_offset[index] * element_bytes;
        memcpy(destination, inputs.data[index], inputs.element_count[index] * element_bytes);
      }
    }
  };
}

// ---- Telling them apart

std::optional<double> sleep_duration_s(const KernelLaunch& launch) {
  if (!launch.name_has("spin_kernel")) {
    return std::nullopt;
  }
  int64_t cycles = launch.argument<int64_t>(0);
  return cycles / (CLOCK_MHZ * 1e6);
}

Effect effect_of(const KernelLaunch& launch) {
  if (launch.name_has("vectorized_elementwise_kernel") || launch.name_has("unrolled_elementwise_kernel")) {
    return elementwise_effect(launch);
  }
  if (launch.name_has("reduce_kernel")) {
    return reduction_effect(launch);
  }
  if (is_cat_of_vectors(launch)) {
    return cat_effect(launch);
  }
  return {};
}
