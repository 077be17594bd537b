/* A plugin in plain C, with no CUDA code. The environment sets its version and its faults. */
#include <burnish/plugin_abi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int setting(const char* name, int fallback) {
  const char* text = getenv(name);
  return text != NULL ? atoi(text) : fallback;
}

/* Join(a, b): int64 vectors, of which b is no longer than a. It gives both end to end, reversed by
 * way of the workspace, and their sum. A negative element is an error. */

static const char* join_shapes(const void* state, BurnishShapeCall* call) {
  (void)state;
  if (call->input_count != 2) return "it takes two inputs";
  const BurnishSize a = call->inputs[0].shape[0];
  const BurnishSize b = call->inputs[1].shape[0];
  const BurnishSize extra = call->constant(call, setting("PROBE_EXTRA", 0));
  const BurnishSize both = call->combine(call, BURNISH_SIZE_ADD, a, b);
  const BurnishSize length = call->combine(call, BURNISH_SIZE_ADD, both, extra);
  const BurnishType joined = {BURNISH_INT64, 1, &length};
  const BurnishType sum = {BURNISH_INT64, 0, NULL};
  call->require(call, BURNISH_REQUIRE_AT_MOST, b, a);
  call->set_output(call, 0, &joined);
  call->set_output(call, 1, &sum);
  call->set_workspace(call,
                      call->combine(call, BURNISH_SIZE_MULTIPLY, both, call->constant(call, 8)));
  return NULL;
}

static const char* join(const void* state, const BurnishRunCall* call) {
  (void)state;
  int64_t* both = call->workspace;
  int64_t length = 0;
  int64_t sum = 0;
  for (size_t input = 0; input < 2; ++input) {
    const int64_t* values = call->inputs[input].data;
    for (int64_t i = 0; i < call->inputs[input].shape[0]; ++i) both[length++] = values[i];
  }
  for (int64_t i = 0; i < length; ++i) {
    if (both[i] < 0) return "an element is negative";
    ((int64_t*)call->outputs[0].data)[length - 1 - i] = both[i];
    sum += both[i];
  }
  if (call->output_count > 1) *(int64_t*)call->outputs[1].data = sum;
  return NULL;
}

/* Echo(): its attributes as text, in uint8. */

typedef struct Text {
  size_t length;
  char bytes[4096];
} Text;

static const char* echo_create(const BurnishAttribute* attributes, size_t count, void** state) {
  Text* text = calloc(1, sizeof(Text));
  char* end = text->bytes;
  for (const BurnishAttribute* a = attributes; a != attributes + count; ++a) {
    end += sprintf(end, "%s=", a->name);
    for (size_t i = 0; i < a->count; ++i) {
      if (a->kind == BURNISH_ATTRIBUTE_TEXT) {
        *end++ = ((const char*)a->values)[i];
      } else if (a->kind == BURNISH_ATTRIBUTE_REALS) {
        end += sprintf(end, "%.17g,", ((const double*)a->values)[i]);
      } else {
        end += sprintf(end, "%lld,", (long long)((const int64_t*)a->values)[i]);
      }
    }
    *end++ = '|';
  }
  text->length = (size_t)(end - text->bytes);
  *state = text;
  return NULL;
}

static const char* echo_shapes(const void* state, BurnishShapeCall* call) {
  const BurnishSize length = call->constant(call, (int64_t)((const Text*)state)->length);
  const BurnishType type = {BURNISH_UINT8, 1, &length};
  call->set_output(call, 0, &type);
  return NULL;
}

static const char* echo(const void* state, const BurnishRunCall* call) {
  const Text* text = state;
  memcpy(call->outputs[0].data, text->bytes, text->length);
  return NULL;
}

static const char* never_runs(const void* state, const BurnishRunCall* call) {
  (void)state;
  (void)call;
  return "it was not meant to run";
}

const BurnishPlugin* burnish_plugin(void) {
  static const BurnishOperator operators[] = {
      {"probe.Join", NULL, NULL, join_shapes, join, NULL},
      {"probe.Echo", echo_create, free, echo_shapes, echo, NULL},
      {"probe.CudaOnly", NULL, NULL, join_shapes, NULL, never_runs},
  };
  static BurnishPlugin plugin = {0, "probe", 0, 3, operators};
  plugin.abi = setting("PROBE_ABI", BURNISH_PLUGIN_ABI);
  plugin.version = setting("PROBE_VERSION", 1);
  return &plugin;
}
