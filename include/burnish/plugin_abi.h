/* The C interface between Burnish and a plugin. A plugin need not link against Burnish.
 *
 * A function of the plugin returns NULL on success. Otherwise it returns a message, which must stay
 * valid until the thread's next call into the plugin. No function may throw. Pointers that Burnish
 * passes are valid only during the call. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "burnish/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The layout of the structs below. A later Burnish still reads every earlier layout. */
#define BURNISH_PLUGIN_ABI 1

/* Element types have the numbers of ONNX's TensorProto.DataType, those not named here included.
 * Types of less than 8 bits take one byte for each element. */
enum {
  BURNISH_FLOAT32 = 1,
  BURNISH_UINT8 = 2,
  BURNISH_INT8 = 3,
  BURNISH_UINT16 = 4,
  BURNISH_INT16 = 5,
  BURNISH_INT32 = 6,
  BURNISH_INT64 = 7,
  BURNISH_BOOL = 9,
  BURNISH_FLOAT16 = 10,
  BURNISH_FLOAT64 = 11,
  BURNISH_UINT32 = 12,
  BURNISH_UINT64 = 13,
  BURNISH_BFLOAT16 = 16
};

enum {
  BURNISH_ATTRIBUTE_INTEGERS = 1, /* `count` of int64_t. A single number is a list of one. */
  BURNISH_ATTRIBUTE_REALS = 2,    /* `count` of double. */
  BURNISH_ATTRIBUTE_TEXT = 3      /* `count` bytes, then a zero. */
};

typedef struct BurnishAttribute {
  const char* name;
  int32_t kind;
  size_t count;
  const void* values;
} BurnishAttribute;

/* Stands for a formula in the network's input sizes, during one call of a shape rule. */
typedef struct BurnishSize {
  size_t handle;
} BurnishSize;

typedef struct BurnishType {
  int32_t dtype;
  size_t rank;
  const BurnishSize* shape;
} BurnishType;

enum {
  BURNISH_SIZE_ADD = 1,
  BURNISH_SIZE_SUBTRACT = 2,
  BURNISH_SIZE_MULTIPLY = 3,
  BURNISH_SIZE_DIVIDE = 4, /* Rounds down. The divisor must be positive. */
  BURNISH_SIZE_MODULO = 5,
  BURNISH_SIZE_MIN = 6,
  BURNISH_SIZE_MAX = 7
};

enum { BURNISH_REQUIRE_EQUAL = 1, BURNISH_REQUIRE_AT_MOST = 2 };

/* What a shape rule reads and calls. Burnish reports a misuse after the rule has returned. */
typedef struct BurnishShapeCall BurnishShapeCall;
struct BurnishShapeCall {
  size_t input_count;
  const BurnishType* inputs;
  size_t output_count;

  BurnishSize (*constant)(BurnishShapeCall* call, int64_t value);
  BurnishSize (*combine)(BurnishShapeCall* call, int32_t operation, BurnishSize a, BurnishSize b);
  /* Returns 1 and sets `value` if the size is a plain number, and else returns 0. */
  int32_t (*fixed)(BurnishShapeCall* call, BurnishSize size, int64_t* value);
  /* Checked at once if it can be, and otherwise before each run. */
  void (*require)(BurnishShapeCall* call, int32_t relation, BurnishSize a, BurnishSize b);
  /* Must be called for each of the `output_count` outputs. Any further ones are ignored. */
  void (*set_output)(BurnishShapeCall* call, size_t index, const BurnishType* type);
  void (*set_workspace)(BurnishShapeCall* call, BurnishSize bytes);
};

/* Dense and row-major. */
typedef struct BurnishTensor {
  void* data;
  int32_t dtype;
  size_t rank;
  const int64_t* shape;
} BurnishTensor;

typedef struct BurnishRunCall {
  size_t input_count;
  const BurnishTensor* inputs; /* They must not be written. */
  size_t output_count;
  const BurnishTensor* outputs;
  void* workspace; /* Scratch memory beside the tensors, as large as the shape rule asked for. */
  void* stream;    /* A cudaStream_t for `run_cuda`, whose context is current. */
} BurnishRunCall;

typedef struct BurnishOperator {
  const char* name; /* "domain.Name", or "Name" in the default domain. */

  /* Reads a node's attributes into the `state` that the other functions get. Both may be NULL. */
  const char* (*create)(const BurnishAttribute* attributes, size_t count, void** state);
  void (*destroy)(void* state);

  /* These may be called from several threads at once. One of the last two may be NULL. */
  const char* (*shape_rule)(const void* state, BurnishShapeCall* call);
  const char* (*run_cpu)(const void* state, const BurnishRunCall* call);
  const char* (*run_cuda)(const void* state, const BurnishRunCall* call);
} BurnishOperator;

typedef struct BurnishPlugin {
  int32_t abi; /* BURNISH_PLUGIN_ABI */
  const char* name;
  /* An engine loads only with the version that built it. Raise it when a meaning changes. */
  int32_t version;
  size_t operator_count;
  const BurnishOperator* operators;
} BurnishPlugin;

/* What a plugin library defines. All that it points to must last as long as the process. */
BURNISH_API const BurnishPlugin* burnish_plugin(void);

#ifdef __cplusplus
}
#endif
