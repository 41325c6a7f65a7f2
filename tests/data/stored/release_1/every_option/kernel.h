/* Attention for x86-64-v3, compiled by attnc from attention. Link with kernel.o.

     attnc_every_option_call call = attnc_every_option_dense(q, k, v, mask, out, lse, sinks, q_offsets, kv_lengths, size_b0, size_h, size_q, size_k);
     void *scratch = malloc(attnc_every_option_scratch_bytes(&call, 1));
     attnc_every_option_run(&call, scratch);

   Nothing here checks the arguments, or that the processor suits the target. */
#ifndef attnc_every_option_H
#define attnc_every_option_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every field is 8 bytes. Strides are in bytes, and may be changed except as noted. */
typedef struct attnc_every_option_call {
  int64_t header[16]; /* set by attnc_every_option_begin */
  const void *q; /* f32[b0, h*group, q, d] */
  int64_t q_strides[4]; /* dimension 3 must be contiguous */
  const void *k; /* f32[b0, h, k, d] */
  int64_t k_strides[4]; /* dimension 3 must be contiguous */
  const void *v; /* f32[b0, h, k, v] */
  int64_t v_strides[4]; /* dimension 3 must be contiguous */
  const void *mask; /* f32[b0, 1, q, k] */
  int64_t mask_strides[4]; /* dimension 3 must be contiguous */
  void *out; /* f32[b0, h*group, q, v] */
  int64_t out_strides[4]; /* dimension 3 must be contiguous */
  void *lse; /* f32[b0, h*group, q] */
  int64_t lse_strides[3];
  const void *sinks; /* one logit per query head, in the type of sums; or null */
  int64_t sinks_strides[1];
  const void *q_offsets; /* int64, one per batch entry; or null */
  int64_t q_offsets_strides[1];
  const void *kv_lengths; /* int64, one per batch entry; or null */
  int64_t kv_lengths_strides[1];
  int64_t size_b0;
  int64_t size_h;
  int64_t size_q;
  int64_t size_k;
  int64_t q_offset;
  int64_t from_end;
  int64_t right;
  int64_t left;
  double scale;
  double softcap;
  double v_scale;
} attnc_every_option_call;

void attnc_every_option(int64_t thread, int64_t unused, attnc_every_option_call *call);
int64_t attnc_every_option_workspace(const attnc_every_option_call *call);

/* A call on dense arrays, with the options that the kernel was described with. */
static inline attnc_every_option_call attnc_every_option_dense(
    const void *q,
    const void *k,
    const void *v,
    const void *mask,
    void *out,
    void *lse,
    const void *sinks,
    const void *q_offsets,
    const void *kv_lengths,
    int64_t size_b0,
    int64_t size_h,
    int64_t size_q,
    int64_t size_k) {
  attnc_every_option_call call;
  for (size_t byte = 0; byte < sizeof call; byte++) ((unsigned char *)&call)[byte] = 0;
  call.q = q;
  call.q_strides[3] = (int64_t)4;
  call.q_strides[2] = (int64_t)4 * 8;
  call.q_strides[1] = (int64_t)4 * 8 * size_q;
  call.q_strides[0] = (int64_t)4 * 8 * size_q * size_h * 2;
  call.k = k;
  call.k_strides[3] = (int64_t)4;
  call.k_strides[2] = (int64_t)4 * 8;
  call.k_strides[1] = (int64_t)4 * 8 * size_k;
  call.k_strides[0] = (int64_t)4 * 8 * size_k * size_h;
  call.v = v;
  call.v_strides[3] = (int64_t)4;
  call.v_strides[2] = (int64_t)4 * 4;
  call.v_strides[1] = (int64_t)4 * 4 * size_k;
  call.v_strides[0] = (int64_t)4 * 4 * size_k * size_h;
  call.mask = mask;
  call.mask_strides[3] = (int64_t)4;
  call.mask_strides[2] = (int64_t)4 * size_k;
  call.mask_strides[1] = (int64_t)4 * size_k * size_q;
  call.mask_strides[0] = (int64_t)4 * size_k * size_q;
  call.out = out;
  call.out_strides[3] = (int64_t)4;
  call.out_strides[2] = (int64_t)4 * 4;
  call.out_strides[1] = (int64_t)4 * 4 * size_q;
  call.out_strides[0] = (int64_t)4 * 4 * size_q * size_h * 2;
  call.lse = lse;
  call.lse_strides[2] = (int64_t)4;
  call.lse_strides[1] = (int64_t)4 * size_q;
  call.lse_strides[0] = (int64_t)4 * size_q * size_h * 2;
  call.sinks = sinks;
  call.sinks_strides[0] = (int64_t)4;
  call.q_offsets = q_offsets;
  call.q_offsets_strides[0] = (int64_t)8;
  call.kv_lengths = kv_lengths;
  call.kv_lengths_strides[0] = (int64_t)8;
  call.size_b0 = size_b0;
  call.size_h = size_h;
  call.size_q = size_q;
  call.size_k = size_k;
  call.q_offset = 0;
  call.from_end = 0;
  call.right = 0;
  call.left = 30;
  call.scale = 0.15;
  call.softcap = 5.0;
  call.v_scale = 2.0;
  return call;
}

/* The scratch memory that this call needs on so many threads. It may have any alignment. */
static inline size_t attnc_every_option_scratch_bytes(const attnc_every_option_call *call, int threads) {
  attnc_every_option_call planned = *call;
  return 64 + (size_t)threads * 8896 + (size_t)attnc_every_option_workspace(&planned);
}

/* Call this before each run. Then let each thread call attnc_every_option_work with its own number. */
static inline void attnc_every_option_begin(attnc_every_option_call *call, void *scratch, int threads) {
  const int64_t arenas = (int64_t)(((uintptr_t)scratch + 63) & ~(uintptr_t)63);
  call->header[0] = call->header[1] = call->header[5] = 0;
  call->header[2] = arenas;
  call->header[3] = 8896;
  call->header[4] = arenas + (int64_t)threads * 8896;
}

/* Returns when the whole result is written, however few of the threads have come. */
static inline void attnc_every_option_work(attnc_every_option_call *call, int thread) {
  attnc_every_option(thread, 0, call);
}

/* All of the work, on the calling thread. */
static inline void attnc_every_option_run(attnc_every_option_call *call, void *scratch) {
  attnc_every_option_begin(call, scratch, 1);
  attnc_every_option_work(call, 0);
}

#ifdef __cplusplus
}
#endif

#endif
