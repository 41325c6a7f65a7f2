/* Attention for x86-64-v3, compiled by attnc from attention. Link with kernel.o.

     attnc_packed_call call = attnc_packed_dense(q, k, v, out, q_starts, kv_starts, size_b, size_h, size_q, size_k, size_kv_token, size_token);
     void *scratch = malloc(attnc_packed_scratch_bytes(&call, 1));
     attnc_packed_run(&call, scratch);

   Nothing here checks the arguments, or that the processor suits the target. */
#ifndef attnc_packed_H
#define attnc_packed_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every field is 8 bytes. Strides are in bytes, and may be changed except as noted. */
typedef struct attnc_packed_call {
  int64_t header[16]; /* set by attnc_packed_begin */
  const void *q; /* f32[token, h, d] */
  int64_t q_strides[3]; /* dimension 2 must be contiguous */
  const void *k; /* f32[kv_token, h, d] */
  int64_t k_strides[3]; /* dimension 2 must be contiguous */
  const void *v; /* f32[kv_token, h, v] */
  int64_t v_strides[3]; /* dimension 2 must be contiguous */
  void *out; /* f32[token, h, v] */
  int64_t out_strides[3]; /* dimension 2 must be contiguous */
  const void *sinks; /* one logit per query head, in the type of sums; or null */
  int64_t sinks_strides[1];
  const void *q_offsets; /* int64, one per batch entry; or null */
  int64_t q_offsets_strides[1];
  const void *kv_lengths; /* int64, one per batch entry; or null */
  int64_t kv_lengths_strides[1];
  const void *q_starts; /* i64, of rank 1 */
  int64_t q_starts_strides[1];
  const void *kv_starts; /* i64, of rank 1 */
  int64_t kv_starts_strides[1];
  int64_t size_b;
  int64_t size_h;
  int64_t size_q;
  int64_t size_k;
  int64_t fewest_queries;
  int64_t q_offset;
  int64_t from_end;
  int64_t right;
  int64_t left;
  double scale;
  double v_scale;
} attnc_packed_call;

void attnc_packed(int64_t thread, int64_t unused, attnc_packed_call *call);
int64_t attnc_packed_workspace(const attnc_packed_call *call);

/* A call on dense arrays, with the options that the kernel was described with. */
static inline attnc_packed_call attnc_packed_dense(
    const void *q,
    const void *k,
    const void *v,
    void *out,
    const void *q_starts,
    const void *kv_starts,
    int64_t size_b,
    int64_t size_h,
    int64_t size_q,
    int64_t size_k,
    int64_t size_kv_token,
    int64_t size_token) {
  attnc_packed_call call;
  for (size_t byte = 0; byte < sizeof call; byte++) ((unsigned char *)&call)[byte] = 0;
  call.q = q;
  call.q_strides[2] = (int64_t)4;
  call.q_strides[1] = (int64_t)4 * 8;
  call.q_strides[0] = (int64_t)4 * 8 * size_h;
  call.k = k;
  call.k_strides[2] = (int64_t)4;
  call.k_strides[1] = (int64_t)4 * 8;
  call.k_strides[0] = (int64_t)4 * 8 * size_h;
  call.v = v;
  call.v_strides[2] = (int64_t)4;
  call.v_strides[1] = (int64_t)4 * 8;
  call.v_strides[0] = (int64_t)4 * 8 * size_h;
  call.out = out;
  call.out_strides[2] = (int64_t)4;
  call.out_strides[1] = (int64_t)4 * 8;
  call.out_strides[0] = (int64_t)4 * 8 * size_h;
  call.q_starts = q_starts;
  call.q_starts_strides[0] = (int64_t)8;
  call.kv_starts = kv_starts;
  call.kv_starts_strides[0] = (int64_t)8;
  call.size_b = size_b;
  call.size_h = size_h;
  call.size_q = size_q;
  call.size_k = size_k;
  call.fewest_queries = 0;
  call.q_offset = 0;
  call.from_end = 1;
  call.right = 0;
  call.left = 1073741824;
  call.scale = 0.3535533905932738;
  call.v_scale = 1.0;
  (void)size_kv_token;
  (void)size_token;
  return call;
}

/* The scratch memory that this call needs on so many threads. It may have any alignment. */
static inline size_t attnc_packed_scratch_bytes(const attnc_packed_call *call, int threads) {
  attnc_packed_call planned = *call;
  return 64 + (size_t)threads * 8768 + (size_t)attnc_packed_workspace(&planned);
}

/* Call this before each run. Then let each thread call attnc_packed_work with its own number. */
static inline void attnc_packed_begin(attnc_packed_call *call, void *scratch, int threads) {
  const int64_t arenas = (int64_t)(((uintptr_t)scratch + 63) & ~(uintptr_t)63);
  call->header[0] = call->header[1] = call->header[5] = 0;
  call->header[2] = arenas;
  call->header[3] = 8768;
  call->header[4] = arenas + (int64_t)threads * 8768;
}

/* Returns when the whole result is written, however few of the threads have come. */
static inline void attnc_packed_work(attnc_packed_call *call, int thread) {
  attnc_packed(thread, 0, call);
}

/* All of the work, on the calling thread. */
static inline void attnc_packed_run(attnc_packed_call *call, void *scratch) {
  attnc_packed_begin(call, scratch, 1);
  attnc_packed_work(call, 0);
}

#ifdef __cplusplus
}
#endif

#endif
