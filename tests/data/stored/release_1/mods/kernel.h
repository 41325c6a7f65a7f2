/* Attention for x86-64-v3, compiled by attnc from attention. Link with kernel.o.

     attnc_mods_call call = attnc_mods_dense(q, k, v, out, table0, size_b, size_h, size_q, size_k);
     void *scratch = malloc(attnc_mods_scratch_bytes(&call, 1));
     attnc_mods_run(&call, scratch);

   Nothing here checks the arguments, or that the processor suits the target. */
#ifndef attnc_mods_H
#define attnc_mods_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every field is 8 bytes. Strides are in bytes, and may be changed except as noted. */
typedef struct attnc_mods_call {
  int64_t header[16]; /* set by attnc_mods_begin */
  const void *q; /* f16[b, q, h, d] */
  int64_t q_strides[4]; /* dimension 3 must be contiguous */
  const void *k; /* f16[b, k, h, d] */
  int64_t k_strides[4]; /* dimension 3 must be contiguous */
  const void *v; /* f16[b, k, h, v] */
  int64_t v_strides[4]; /* dimension 3 must be contiguous */
  void *out; /* f16[b, q, h, v] */
  int64_t out_strides[4]; /* dimension 3 must be contiguous */
  const void *sinks; /* one logit per query head, in the type of sums; or null */
  int64_t sinks_strides[1];
  const void *q_offsets; /* int64, one per batch entry; or null */
  int64_t q_offsets_strides[1];
  const void *kv_lengths; /* int64, one per batch entry; or null */
  int64_t kv_lengths_strides[1];
  const void *table0; /* i64, of rank 1 */
  int64_t table0_strides[1];
  int64_t size_b;
  int64_t size_h;
  int64_t size_q;
  int64_t size_k;
  int64_t q_offset;
  int64_t from_end;
  double scale;
  int64_t number0;
  double number1;
  int64_t table0_size0;
  int64_t number2;
  double v_scale;
} attnc_mods_call;

void attnc_mods(int64_t thread, int64_t unused, attnc_mods_call *call);
int64_t attnc_mods_workspace(const attnc_mods_call *call);

/* A call on dense arrays, with the options that the kernel was described with. */
static inline attnc_mods_call attnc_mods_dense(
    const void *q,
    const void *k,
    const void *v,
    void *out,
    const void *table0,
    int64_t size_b,
    int64_t size_h,
    int64_t size_q,
    int64_t size_k) {
  attnc_mods_call call;
  for (size_t byte = 0; byte < sizeof call; byte++) ((unsigned char *)&call)[byte] = 0;
  call.q = q;
  call.q_strides[3] = (int64_t)2;
  call.q_strides[2] = (int64_t)2 * 8;
  call.q_strides[1] = (int64_t)2 * 8 * size_h;
  call.q_strides[0] = (int64_t)2 * 8 * size_h * size_q;
  call.k = k;
  call.k_strides[3] = (int64_t)2;
  call.k_strides[2] = (int64_t)2 * 8;
  call.k_strides[1] = (int64_t)2 * 8 * size_h;
  call.k_strides[0] = (int64_t)2 * 8 * size_h * size_k;
  call.v = v;
  call.v_strides[3] = (int64_t)2;
  call.v_strides[2] = (int64_t)2 * 8;
  call.v_strides[1] = (int64_t)2 * 8 * size_h;
  call.v_strides[0] = (int64_t)2 * 8 * size_h * size_k;
  call.out = out;
  call.out_strides[3] = (int64_t)2;
  call.out_strides[2] = (int64_t)2 * 8;
  call.out_strides[1] = (int64_t)2 * 8 * size_h;
  call.out_strides[0] = (int64_t)2 * 8 * size_h * size_q;
  call.table0 = table0;
  call.table0_strides[0] = (int64_t)8;
  call.size_b = size_b;
  call.size_h = size_h;
  call.size_q = size_q;
  call.size_k = size_k;
  call.q_offset = 0;
  call.from_end = 1;
  call.scale = 0.3535533905932738;
  call.number0 = 8;
  call.number1 = 30.0;
  call.table0_size0 = 200;
  call.number2 = 2;
  call.v_scale = 1.0;
  return call;
}

/* The scratch memory that this call needs on so many threads. It may have any alignment. */
static inline size_t attnc_mods_scratch_bytes(const attnc_mods_call *call, int threads) {
  attnc_mods_call planned = *call;
  return 64 + (size_t)threads * 16832 + (size_t)attnc_mods_workspace(&planned);
}

/* Call this before each run. Then let each thread call attnc_mods_work with its own number. */
static inline void attnc_mods_begin(attnc_mods_call *call, void *scratch, int threads) {
  const int64_t arenas = (int64_t)(((uintptr_t)scratch + 63) & ~(uintptr_t)63);
  call->header[0] = call->header[1] = call->header[5] = 0;
  call->header[2] = arenas;
  call->header[3] = 16832;
  call->header[4] = arenas + (int64_t)threads * 16832;
}

/* Returns when the whole result is written, however few of the threads have come. */
static inline void attnc_mods_work(attnc_mods_call *call, int thread) {
  attnc_mods(thread, 0, call);
}

/* All of the work, on the calling thread. */
static inline void attnc_mods_run(attnc_mods_call *call, void *scratch) {
  attnc_mods_begin(call, scratch, 1);
  attnc_mods_work(call, 0);
}

#ifdef __cplusplus
}
#endif

#endif
