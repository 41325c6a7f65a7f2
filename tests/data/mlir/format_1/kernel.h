/* Attention for x86-64-v3, compiled by attnc from main_async. Link with kernel.o.

     attnc_format_1_call call = attnc_format_1_dense(q, k, v, out, size_q, size_k, number0);
     void *scratch = malloc(attnc_format_1_scratch_bytes(&call, 1));
     attnc_format_1_run(&call, scratch);

   Nothing here checks the arguments, or that the processor suits the target.
   This is the attention op alone. Its function also reshapes, converts or supplies some
   of these arrays, as `function` in manifest.json records. */
#ifndef attnc_format_1_H
#define attnc_format_1_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every field is 8 bytes. Strides are in bytes, and may be changed except as noted. */
typedef struct attnc_format_1_call {
  int64_t header[16]; /* set by attnc_format_1_begin */
  const void *q; /* f32[h, q, d] */
  int64_t q_strides[3]; /* dimension 2 must be contiguous */
  const void *k; /* f32[h, k, d] */
  int64_t k_strides[3]; /* dimension 2 must be contiguous */
  const void *v; /* f32[h, k, v] */
  int64_t v_strides[3]; /* dimension 2 must be contiguous */
  void *out; /* f32[h, q, v] */
  int64_t out_strides[3]; /* dimension 2 must be contiguous */
  const void *sinks; /* one logit per query head, in the type of sums; or null */
  int64_t sinks_strides[1];
  const void *q_offsets; /* int64, one per batch entry; or null */
  int64_t q_offsets_strides[1];
  const void *kv_lengths; /* int64, one per batch entry; or null */
  int64_t kv_lengths_strides[1];
  int64_t size_h;
  int64_t size_q;
  int64_t threads;
  int64_t size_k;
  int64_t q_offset;
  int64_t from_end;
  double scale;
  int64_t number0;
  double v_scale;
} attnc_format_1_call;

void attnc_format_1(int64_t thread, int64_t unused, attnc_format_1_call *call);
int64_t attnc_format_1_workspace(const attnc_format_1_call *call);

/* A call on dense arrays, with the options that the kernel was described with. */
static inline attnc_format_1_call attnc_format_1_dense(
    const void *q,
    const void *k,
    const void *v,
    void *out,
    int64_t size_q,
    int64_t size_k,
    int64_t number0) {
  attnc_format_1_call call;
  for (size_t byte = 0; byte < sizeof call; byte++) ((unsigned char *)&call)[byte] = 0;
  call.q = q;
  call.q_strides[2] = (int64_t)4;
  call.q_strides[1] = (int64_t)4 * 8;
  call.q_strides[0] = (int64_t)4 * 8 * size_q;
  call.k = k;
  call.k_strides[2] = (int64_t)4;
  call.k_strides[1] = (int64_t)4 * 8;
  call.k_strides[0] = (int64_t)4 * 8 * size_k;
  call.v = v;
  call.v_strides[2] = (int64_t)4;
  call.v_strides[1] = (int64_t)4 * 8;
  call.v_strides[0] = (int64_t)4 * 8 * size_k;
  call.out = out;
  call.out_strides[2] = (int64_t)4;
  call.out_strides[1] = (int64_t)4 * 8;
  call.out_strides[0] = (int64_t)4 * 8 * size_q;
  call.size_h = 2;
  call.size_q = size_q;
  call.threads = 1;
  call.size_k = size_k;
  call.q_offset = 0;
  call.from_end = 0;
  call.scale = 0.3535533905932738;
  call.number0 = number0;
  call.v_scale = 1.0;
  return call;
}

/* The scratch memory that this call needs on so many threads. It may have any alignment. */
static inline size_t attnc_format_1_scratch_bytes(const attnc_format_1_call *call, int threads) {
  attnc_format_1_call planned = *call;
  planned.threads = threads;
  return 64 + (size_t)threads * 75328 + (size_t)attnc_format_1_workspace(&planned);
}

/* Call this before each run. Then let each thread call attnc_format_1_work with its own number. */
static inline void attnc_format_1_begin(attnc_format_1_call *call, void *scratch, int threads) {
  const int64_t arenas = (int64_t)(((uintptr_t)scratch + 63) & ~(uintptr_t)63);
  call->header[0] = call->header[1] = call->header[5] = 0;
  call->header[2] = arenas;
  call->header[3] = 75328;
  call->header[4] = arenas + (int64_t)threads * 75328;
  call->threads = threads;
}

/* Returns when the whole result is written, however few of the threads have come. */
static inline void attnc_format_1_work(attnc_format_1_call *call, int thread) {
  attnc_format_1(thread, 0, call);
}

/* All of the work, on the calling thread. */
static inline void attnc_format_1_run(attnc_format_1_call *call, void *scratch) {
  attnc_format_1_begin(call, scratch, 1);
  attnc_format_1_work(call, 0);
}

#ifdef __cplusplus
}
#endif

#endif
